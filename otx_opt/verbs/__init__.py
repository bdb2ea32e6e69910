"""The one-call interface. The CLI is a thin layer over these functions."""
