"""Cascades: a small model answers the images that it is sure of, and passes the others on."""
