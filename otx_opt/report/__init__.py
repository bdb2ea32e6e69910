"""HTML and terminal views of a report."""
