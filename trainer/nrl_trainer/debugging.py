"""The trainer's side of `spec.debug`: which processes pause, after which errors, and the timeouts that then wait."""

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

ActorClass = TypeVar("ActorClass", bound=type)
SETUP_HOOK = f"{hook.__name__}.{hook.install.__name__}"  # Ray runs it in each worker before it imports the actor.
_LONGEST_PAUSE_SECONDS = 14 * 86400  # As milliseconds, it still fits in 31 bits.


class PausableClock:
    """A monotonic clock that stands still while any process of the run is paused.

    The driver's is told of all pauses, an episode worker's of its own, and no other of any.
    """

    def __init__(self) -> None:
        # The seconds spent in pauses, and the reading at which it stands. One tuple, since other threads read it.
        self._state: tuple[float, float | None] = (0.0, None)

    def now(self) -> float:
        paused_seconds, paused_at = self._state
        return time.monotonic() - paused_seconds if paused_at is None else paused_at

    def set_paused(self, paused: bool) -> None:
        was_paused = self._state[1] is not None
        if paused != was_paused:
            now = self.now()
            self._state = (time.monotonic() - now, now if paused else None)


CLOCK = PausableClock()


def configure(job_config: JobConfig) -> None:
    """Turns debugging on or off for the run. The driver calls it before anything reads a timeout."""
    debugged = job_config.spec.debug and job_config.purpose == "training"
    os.environ[hook.FOLDER_VARIABLE] = str(job_config.pod_folder) if debugged else ""


def actor_environment() -> dict[str, str]:
    """Returns the environment variables that pass the driver's setting on to the actors."""
    if not hook.enabled():
        return {hook.FOLDER_VARIABLE: ""}
    return {
        hook.FOLDER_VARIABLE: os.environ[hook.FOLDER_VARIABLE],
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(_LONGEST_PAUSE_SECONDS),
    }


def debug_timeout(seconds: int) -> int:
    """Returns the value for a library's timeout: `seconds`, or in a debugged run one that outlasts any pause.

    Such a timeout cannot be made to stand still. The watchdog still catches a hang.
    """
    return _LONGEST_PAUSE_SECONDS if hook.enabled() else seconds


def vllm_options() -> dict[str, object]:
    """Returns the engine arguments that keep vLLM from timing out during a pause."""
    names = ("distributed_timeout_seconds", "cpu_distributed_timeout_seconds")
    return dict.fromkeys(names, _LONGEST_PAUSE_SECONDS) if hook.enabled() else {}


def register_process(folder: Path, title: str) -> None:
    """Gives this process its name, in stacks and in pauses."""
    stacks.register_process(folder, title)
    hook.install(title)


def post_mortem(error: Exception) -> None:
    """Pauses at the error in a debugged run, unless it is a plain mistake of the user's or began in another process."""
    if not hook.enabled():
        return
    traced = failures.error_to_trace(error)
    if traced and not _is_secondary_error(error):
        hook.post_mortem(traced)


def with_post_mortem(actor_class: ActorClass) -> ActorClass:
    """Decorates an actor's class, so that an error in a public method pauses before Ray takes it to the driver."""
    if hook.enabled():
        for name, method in list(vars(actor_class).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(actor_class, name, _pausing_on_error(method))
    return actor_class


def _pausing_on_error(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            post_mortem(error)
            raise

    return call


def _is_secondary_error(error: Exception) -> bool:
    """Whether the error only follows from what happened in another process."""
    # Ray is known by name, since its import may be what failed.
    through_ray = any(base.__module__ == "ray.exceptions" for base in type(error).__mro__)
    given_up = isinstance(error, ConnectionAbortedError | Superseded)
    return through_ray or given_up or failures.describe(error).cause in (Cause.CRASHED, Cause.STALLED)
