"""The REST job service, and its client."""
