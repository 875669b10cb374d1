"""Keeps the groups of each step, for another run to learn from."""
