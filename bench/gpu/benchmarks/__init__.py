"""The timed parts of the GPU bundle. Each module has `measure`, which returns its metrics."""
