"""`python -m ray.actor MODULE CLASS DESCRIPTOR` is an actor's process. It answers calls until the driver ends it."""

import faulthandler
import importlib
import json
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

PEAKS_VARIABLE = "STAND_IN_GPU_PEAKS"  # A folder for each actor's peak of GPU memory, which only it can know.


def serve(actor: Any, connection: Connection) -> None:
    while True:
        try:
            method, arguments, named = connection.recv()
        except EOFError:
            return
        if method == "__ray_terminate__":
            return
        try:
            result = _call(actor, method, list(map(pickle.loads, arguments)), pickle.loads(named))
            response = cloudpickle.dumps((result, None))
            del result  # It may hold a GPU's memory.
        except Exception as error:  # noqa: BLE001 - the driver raises it
            response = cloudpickle.dumps((_portable(error), traceback.format_exc()))
        connection.send_bytes(response)


def _call(actor: Any, method: str, arguments: list[Any], named: dict[str, Any]) -> Any:
    if method == "__ray_ready__":
        return True
    if method == "__ray_call__":
        return arguments[0](actor, *arguments[1:], **named)
    return getattr(actor, method)(*arguments, **named)


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:  # noqa: BLE001 - its own constructor runs, and may raise anything
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _record_gpu_peak(name: str) -> None:
    folder = os.environ.get(PEAKS_VARIABLE)
    torch = sys.modules.get("torch")
    if folder and torch and torch.cuda.is_initialized():
        peak = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        Path(folder, f"{name}.json").write_text(json.dumps(peak))


if __name__ == "__main__":
    module, name, descriptor = sys.argv[1:]
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(int(descriptor), False)
    serve(getattr(importlib.import_module(module), name)(), Connection(int(descriptor)))
    _record_gpu_peak(name)
    os._exit(0)  # As Ray does: an engine's thread never ends.
