"""Brings a run's code to its head pod: from a snapshot in the storage, or from a git repository."""
