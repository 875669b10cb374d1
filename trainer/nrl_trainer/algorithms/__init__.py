"""Algorithms, as pure functions."""
