"""Holds a program's `ray.init` until its code is on the workers, so that its own imports can overlap the delivery.

The runner copies this file onto the program's path, and Ray calls it as the hook for runtime environments.
"""

import importlib
import os
import time
from pathlib import Path

HOOK = "RAY_RUNTIME_ENV_HOOK"
NEXT_HOOK = "NRL_NEXT_RUNTIME_ENV_HOOK"  # The hook that the image or the user had set.
CLOSED = "NRL_GATE"  # A file that is there for as long as the program must wait.


def wait(runtime_env: object) -> object:
    """Blocks while the gate is closed, and then calls the hook that this one has replaced."""
    while (closed := os.environ.get(CLOSED)) and Path(closed).exists():
        time.sleep(0.02)
    module, _, function = os.environ.get(NEXT_HOOK, "").rpartition(".")
    return getattr(importlib.import_module(module), function)(runtime_env) if module else runtime_env
