"""Which smaller model to try next."""
