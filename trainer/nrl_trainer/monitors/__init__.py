"""Sends a run's metrics to TensorBoard, Weights & Biases and MLflow.

    the driver                                              a subprocess for each monitor
    MonitorGroup -> MonitorClient (a thread each) -- JSON lines --> __main__ -> Monitor

The monitors' libraries run only in the subprocesses, so that none can hang or crash the run.
"""
