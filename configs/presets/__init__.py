"""The shipped presets, one YAML recipe each."""
