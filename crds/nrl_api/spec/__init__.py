"""The models of an RLRun's spec, a module for each section. `root.py` puts them together."""
