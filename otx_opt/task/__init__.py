"""What a task plugin implements."""
