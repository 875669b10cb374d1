"""The bundle for a bare GPU machine: `pack` makes it, and `python -m bench.gpu` is its command."""
