"""Checks what users send before it is stored or queued."""
