"""From an exception to the cause that the operator acts on. Imports nothing heavy, as that may be what failed."""

import errno
import re
import traceback
from collections.abc import Iterator

from nrl_api.causes import Cause, PassingError
from nrl_api.errors import UserError, one_line
from nrl_api.events import Ended
from nrl_api.status import MAX_LAST_LINES

# Against the type's name and the message. The first that matches counts.
_SIGNATURES = {
    Cause.GPU_FAULT: r"\bXid\b|\bECC error|uncorrectable NVLink|fallen off the bus|GPU is lost|cudaErrorECC"
    r"|CUDA-capable device\(s\) is/are busy or unavailable",
    Cause.GPU_MEMORY: r"CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED",
    Cause.HOST_MEMORY: r"^MemoryError|DefaultCPUAllocator|node (running|was running) low on memory",
    Cause.NON_FINITE: r"^FloatingPointError",
    Cause.CRASHED: r"^(ActorDied|ActorUnavailable|ActorUnschedulable|RayActor|DistBackend|DistNetwork|DistStore)Error"
    r"|gloo/transport|NCCL error",
}
_REMOTE_IO = 121  # Linux's, which s3fs gives for an error of the server.
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EBUSY, errno.ETIMEDOUT, _REMOTE_IO)
_NETWORK_ERRORS = re.compile(
    r"(Connection(Refused|Reset|Closed)?|Connect|EndpointConnection|Read)(Error|Timeout(Error)?)|(FS)?TimeoutError"
)
_ADVICE = {Cause.GPU_MEMORY: "; lower spec.training.maxTokensPerDevice, or set recomputeActivations"}


def original(error: BaseException) -> BaseException:
    """Ray wraps what an actor raised."""
    inner = getattr(error, "cause", None)
    return inner if isinstance(inner, BaseException) else error


def traced(error: BaseException) -> BaseException | None:
    """The part that deserves a traceback."""
    return error.__cause__ if isinstance(original(error), UserError) else error


def describe(error: BaseException) -> Ended:
    inner, shown = original(error), traced(error)
    text = str(inner) if isinstance(inner, UserError) else f"{type(inner).__name__}: {inner}"
    cause = _cause(inner, text)
    lines = re.sub(r"\x1b\[[0-9;]*m", "", "".join(traceback.format_exception(shown))).splitlines() if shown else []
    address = re.search(r"\bip(?:=|: )([0-9a-f.:]+)", str(error)) if inner is not error or "Actor" in text else None
    return Ended(
        outcome="Failed",
        cause=cause,
        message=one_line(text, 800) + _ADVICE.get(cause, ""),
        address=address[1] if address else inner.address if isinstance(inner, PassingError) else None,
        last_lines=[line for line in lines if line.strip(" ^~")][-MAX_LAST_LINES:],
    )


def _cause(error: BaseException, text: str) -> Cause:
    if isinstance(error, PassingError):
        return error.kind
    if any(map(_is_outage, _chain(error))):
        return Cause.STORAGE
    known = (cause for cause, pattern in _SIGNATURES.items() if re.search(pattern, text))
    if isinstance(error, UserError):
        return Cause.GPU_FAULT if Cause.GPU_FAULT in known else Cause.BAD_INPUT
    return next(known, Cause.EXCEPTION)


def _is_outage(error: BaseException) -> bool:
    full_or_broken = isinstance(error, OSError) and error.errno in _STORAGE_ERRORS
    status = getattr(getattr(error, "response", None), "status_code", None) or 0
    return full_or_broken or bool(_NETWORK_ERRORS.fullmatch(type(error).__name__)) or status == 429 or status >= 500


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
