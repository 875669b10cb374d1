"""What the operator, the trainer and the plugin share: the RLRun models, progress events and the run directory."""

__version__ = "0.1.0"
