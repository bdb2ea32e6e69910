"""The task interface, the base task and the packaging of results."""
