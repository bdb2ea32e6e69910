"""Recipes as data: the model, the presets, and readers of other systems' files."""
