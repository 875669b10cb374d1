"""Reads and writes a run's storage for the plugin, which runs `python -m nrl_operator.transfer` in a pod that has it.

The operator itself does not use this. It is here because it must ship in the operator's image, which the head's
reporter and the reader pod both run. The plugin may be of another release, so the verbs, the query classes' names and
their fields must stay as they are.
"""
