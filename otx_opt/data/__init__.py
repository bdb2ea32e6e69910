"""Reading, checking and serving images."""
