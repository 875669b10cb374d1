"""Reads the rows of one file, in any format."""
