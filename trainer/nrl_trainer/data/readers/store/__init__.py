"""Keeps parsed rows on disk."""
