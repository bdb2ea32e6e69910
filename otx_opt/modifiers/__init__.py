"""One module or folder per technique. Their options import without torch."""
