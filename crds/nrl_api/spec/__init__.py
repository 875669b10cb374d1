"""The models of an RLRun's spec, a module for each section. `root.py` puts them together.

`training_spec.py` adds what holds only for a run of nrl's own trainer.
"""
