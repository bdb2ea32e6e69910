"""A job's steps, from loading its inputs to packaging its result."""
