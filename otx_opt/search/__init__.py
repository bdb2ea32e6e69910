"""The state of a running job, and the gate that judges its candidates."""
