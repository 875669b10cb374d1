"""Calls to Ray actors that mypy can check, and waiting for several at once."""

import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError

ACTOR_LOST = (RayActorError, ActorUnschedulableError, OutOfMemoryError)  # The process or its pod is gone.
_POLL_SECONDS = 0.25

Actor = TypeVar("Actor")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
T_co = TypeVar("T_co", covariant=True)


class Handle(Generic[T_co]):
    """The type of Ray's handle on an actor of the given class. It is only for annotations."""


class Ref(Generic[T_co]):
    """The type of Ray's reference to a call's result. It is only for annotations."""


class PlainData(tuple[T_co, ...]):
    """An argument with many objects, all of importable classes. It arrives as a tuple.

    Ray's own pickler runs Python code for each object, in case that is a function or a class to be sent by value.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(tuple(self), protocol=5, buffer_callback=buffers.append)
        return _unpickle, (pickle.PickleBuffer(pickled), buffers)


def _unpickle(pickled: memoryview, buffers: list[memoryview]) -> Any:
    return pickle.loads(pickled, buffers=buffers)


def remote(
    actor: Handle[Actor],
    method: Callable[Concatenate[Actor, Arguments], Result],
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Ref[Result]:
    """Begins a call, as in `remote(worker, TrainWorker.export, folder)`."""
    ref: Ref[Result] = getattr(actor, method.__name__).remote(*arguments, **keywords)
    return ref


def once_ready(ref: Ref[Result]) -> Result:
    """Makes a reference an argument of `remote`. Ray holds that call back, and passes the result or the error."""
    return cast(Result, ref)


def in_object_store(value: Result) -> Result:
    """Copies an argument of several calls into Ray's object store once. It is owned by this process."""
    return cast(Result, ray.put(value))


def result_of(ref: Ref[Result]) -> Result:
    """Waits for a call, and returns its result or raises its error."""
    result: Result = ray.get(ref)
    return result


def finished(refs: Sequence[Ref[Result]], seconds: float, *, wait_for_all: bool = True) -> list[Ref[Result]]:
    """Waits up to `seconds` for all of the calls, or for the first, and returns those that have ended."""
    if not refs:
        return []
    if not wait_for_all:
        ray.wait(list(refs), timeout=seconds)
        seconds = 0
    done, _ = ray.wait(list(refs), num_returns=len(refs), timeout=seconds)
    return list(done)


def gather(refs: Iterable[Ref[Result]], deadline: float | None = None) -> list[Result]:
    """Returns the results of all calls, or raises at the first failure. `deadline` is by `time.monotonic`.

    Waiting for the calls in order could hang on a worker that waits for the failed one.
    """
    all_refs = list(refs)
    pending = all_refs
    while pending:
        timeout = None if deadline is None else max(0, deadline - time.monotonic())
        done, pending = ray.wait(pending, timeout=timeout)
        if not done:
            raise TimeoutError(f"{len(pending)} of {len(all_refs)} processes did not answer")
        ray.get(done)
    return list(ray.get(all_refs))


def gather_polling(refs: Iterable[Ref[Result]], poll: Callable[[], None]) -> list[Result]:
    """Does as `gather`, and calls `poll` several times a second while it waits."""
    all_refs = list(refs)
    pending = all_refs
    while pending:
        done = finished(pending, _POLL_SECONDS, wait_for_all=False)  # Ranks end at about the same time.
        if done:
            ray.get(done)
            ended = set(done)
            pending = [ref for ref in pending if ref not in ended]
        else:
            poll()
    return list(ray.get(all_refs))


def dead_actors(actors: Sequence[Handle[Actor]], seconds: float) -> list[Handle[Actor]]:
    """Returns the actors that Ray knows to be dead within `seconds`. One that is only busy is not among them."""
    pings = {actor.__ray_ready__.remote(): actor for actor in actors}  # type: ignore[attr-defined]
    dead = []
    for ping in finished(list(pings), seconds):
        try:
            ray.get(ping)
        except ACTOR_LOST:
            dead.append(pings[ping])
    return dead
