"""The parts of the driver, which is the process that runs `loop.py` and directs the workers.

`setup` builds a `Run`, which owns the training state. `batches` assembles what a step learns from, and `learner` turns
that into advantages and updates. The `watchdog` is a thread that notices stops and stalls.
"""
