"""Sends a run's metrics to TensorBoard, Weights & Biases and MLflow."""

from nrl_trainer.monitors.libraries import require_libraries
from nrl_trainer.monitors.monitors import Monitors

__all__ = ["Monitors", "require_libraries"]
