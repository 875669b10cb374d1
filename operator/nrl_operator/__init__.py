"""The operator: watch, decide, act."""
