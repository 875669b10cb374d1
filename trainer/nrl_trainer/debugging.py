"""The trainer's side of `spec.debug`: which processes pause, after which errors, and the time-outs that then wait."""

import functools
import inspect
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nrl_api.causes import Cause
from nrl_api.protocol.job_config import JobConfig
from nrl_api.storage.run_directory import Superseded
from nrl_pod import stacks
from nrl_pod.debugger import hook
from nrl_trainer import failures

Kind = TypeVar("Kind", bound=type)
SETUP_HOOK = f"{hook.__name__}.{hook.install.__name__}"  # Ray runs it in each worker before it imports the actor.
_LONGEST_PAUSE_SECONDS = 14 * 86400  # As milliseconds, it still fits in 31 bits.


class PausableClock:
    """Stands still while any process of the run is paused. Only the driver's knows of that."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)  # The seconds lost, and the time at which it stands.

    def now(self) -> float:
        lost, standing = self._state
        return time.monotonic() - lost if standing is None else standing

    def set_paused(self, still: bool) -> None:
        if still != (self._state[1] is not None):
            now = self.now()
            self._state = (time.monotonic() - now, now if still else None)


CLOCK = PausableClock()


def configure(assignment: JobConfig) -> None:
    """In the driver, before anything reads a time-out."""
    debugged = assignment.spec.debug and assignment.purpose == "training"
    os.environ[hook.FOLDER_VARIABLE] = assignment.door if debugged else ""


def actor_environment() -> dict[str, str]:
    """For the actors."""
    if not hook.enabled():
        return {hook.FOLDER_VARIABLE: ""}
    return {
        hook.FOLDER_VARIABLE: os.environ[hook.FOLDER_VARIABLE],
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(_LONGEST_PAUSE_SECONDS),
    }


def debug_timeout(seconds: int) -> int:
    """For a library's time-out, which cannot be made to wait. The watch still catches a hang."""
    return _LONGEST_PAUSE_SECONDS if hook.enabled() else seconds


def vllm_options() -> dict[str, object]:
    names = ("distributed_timeout_seconds", "cpu_distributed_timeout_seconds")
    return dict.fromkeys(names, _LONGEST_PAUSE_SECONDS) if hook.enabled() else {}


def register_process(folder: Path, title: str) -> None:
    """Gives this process its name, in stacks and in pauses."""
    stacks.register_process(folder, title)
    hook.install(title)


def post_mortem(error: Exception) -> None:
    if hook.enabled() and (traced := failures.error_to_trace(error)) and not _is_echo(error):
        hook.post_mortem(traced)


def with_post_mortem(kind: Kind) -> Kind:
    """For an actor's class: an error in one of its methods pauses before Ray takes it to the driver."""
    for name, method in list(vars(kind).items()) if hook.enabled() else ():
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(kind, name, _examining(method))
    return kind


def _examining(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: object, **named: object) -> Any:
        try:
            return method(*arguments, **named)
        except Exception as error:
            post_mortem(error)
            raise

    return call


def _is_echo(error: Exception) -> bool:
    """Of what happened in another process. Ray is known by name, since its import may be what failed."""
    through_ray = any(kind.__module__ == "ray.exceptions" for kind in type(error).__mro__)
    given_up = isinstance(error, ConnectionAbortedError | Superseded)
    return through_ray or given_up or failures.describe(error).cause in (Cause.CRASHED, Cause.STALLED)
