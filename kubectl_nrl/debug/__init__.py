"""Attaches debuggers to a run, and writes bug reports."""
