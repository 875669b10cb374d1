"""Keeps every completion in the run directory's `rollouts/`, as Parquet files that a thread writes."""
