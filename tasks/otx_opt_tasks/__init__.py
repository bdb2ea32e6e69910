"""The built-in task plugins."""
