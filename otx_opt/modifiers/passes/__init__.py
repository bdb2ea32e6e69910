"""Passes: one-shot modifiers that inspect or change the PyTorch model. Their options import without torch."""
