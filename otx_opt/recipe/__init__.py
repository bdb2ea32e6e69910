"""Recipes, the presets that ship as recipes, and their execution."""
