"""Runs a user's own program, `spec.entrypoint`, in the head pod. `runner.py` is the way in."""
