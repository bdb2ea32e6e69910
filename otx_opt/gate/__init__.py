"""Scores and times saved models, and says which keep the budget."""
