"""Benchmarks, each beside its peer: `make bench`."""
