"""Modifiers that act between two epochs of a timeline."""
