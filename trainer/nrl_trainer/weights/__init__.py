"""Weights on their way between files, ranks and engines. They always go by their names in the model's files."""
