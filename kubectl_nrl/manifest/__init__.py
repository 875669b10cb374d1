"""Turns a manifest file, the bases that it extends and `--set` into validated runs. Start at `loading.py`."""
