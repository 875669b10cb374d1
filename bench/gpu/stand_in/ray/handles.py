"""The driver's end of an actor. One thread sends its calls in order, and waits for each response."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from types import SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from .exceptions import RayActorError, RayTaskError

ObjectRef = Future[Any]
GPUS_VARIABLE = "STAND_IN_GPU_IDS"
_EXIT_SECONDS = 10


class ActorHandle:
    """Starts an actor's process, and offers its methods as `handle.method.remote(...)`."""

    def __init__(self, kind: type, variables: dict[str, str]) -> None:
        self._name = kind.__name__
        self._connection, actors_end = Pipe()
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with actors_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "ray.actor", kind.__module__, self._name, str(actors_end.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[actors_end.fileno()],
            )
        self._calls = ThreadPoolExecutor(1, self._name)

    def __getattr__(self, method: str) -> SimpleNamespace:
        if method.startswith("_") and method not in ("__ray_call__", "__ray_ready__"):
            raise AttributeError(method)
        return SimpleNamespace(remote=partial(self._submit, method))

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Lets an idle actor end by itself, so that it records its peak memory."""
        self._submit("__ray_terminate__")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()

    def _submit(self, method: str, /, *arguments: object, **named: object) -> ObjectRef:
        """Arguments are pickled at once, since the caller may change them. A reference stands for its result."""
        pickled = [argument if isinstance(argument, Future) else cloudpickle.dumps(argument) for argument in arguments]
        return self._calls.submit(self._call, method, pickled, cloudpickle.dumps(named))

    def _call(self, method: str, arguments: list[ObjectRef | bytes], named: bytes) -> Any:
        resolved = [
            cloudpickle.dumps(argument.result()) if isinstance(argument, Future) else argument for argument in arguments
        ]
        try:
            self._connection.send((method, resolved, named))
            result, trace = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise RayActorError(f"the process of {self._name} ended with code {self._process.wait()}") from None
        if trace:
            raise RayTaskError.of(trace, result)
        return result
