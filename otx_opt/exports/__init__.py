"""A model in other formats, each reloaded and held to the budget."""
