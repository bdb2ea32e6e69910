"""The float model that a job works on: its weights, structural edits and export."""
