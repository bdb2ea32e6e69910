"""The one-call functions: optimize, train, export, predict and the run modes."""
