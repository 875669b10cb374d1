"""Turns an exception into the cause that the operator acts on. It imports nothing heavy, as that may have failed."""

import errno
import re
import traceback
from collections.abc import Iterator

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import SetupError, UserError, one_line
from nrl_api.protocol import known_faults
from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.known_faults import KnownFault
from nrl_api.redaction.ansi import strip_ansi
from nrl_api.status import MAX_LAST_LINES, MAX_PROBLEMS

_REMOTE_IO = 121  # Linux's, which s3fs gives for an error of the server.
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EBUSY, errno.ETIMEDOUT, _REMOTE_IO)
_NETWORK_ERRORS = re.compile(
    r"(Connection(Refused|Reset|Closed)?|Connect|EndpointConnection|Read)(Error|Timeout(Error)?)|(FS)?TimeoutError"
    r"|RemoteProtocolError"
)
# Of an actor that could not even be made, Ray passes on only the traceback's text.
_QUOTED_SETUP_ERROR = re.compile(rf"^{re.escape(SetupError.__module__)}\.SetupError: (.+)", re.MULTILINE)
_ACTOR_ADDRESS = re.compile(r"\bip(?:=|: )([0-9a-f.:]+)")  # As Ray's errors give it.


def unwrap(error: BaseException) -> BaseException:
    """Returns what an actor raised if Ray has wrapped it, and otherwise the error itself."""
    inner = getattr(error, "cause", None)
    return inner if isinstance(inner, BaseException) else error


def error_to_trace(error: BaseException) -> BaseException | None:
    """Returns the error whose traceback is worth showing. For a user's mistake that is only its cause, if any."""
    return error.__cause__ if isinstance(unwrap(error), UserError) else error


def describe(error: BaseException) -> AttemptEnded:
    """Returns the result of an attempt that this error has ended."""
    inner = unwrap(error)
    text = str(inner) if isinstance(inner, UserError) else f"{type(inner).__name__}: {inner}"
    came_from_actor = inner is not error or "Actor" in text
    if not isinstance(inner, UserError) and (quoted := _QUOTED_SETUP_ERROR.search(text)):
        text = quoted[1]
        inner = SetupError(text)

    address = inner.address if isinstance(inner, RetryableError) else None
    if came_from_actor and (actor_address := _ACTOR_ADDRESS.search(str(error))):
        address = actor_address[1]
    problems = [one_line(problem) for problem in inner.problems] if isinstance(inner, UserError) else []
    cause, fault = _classify(inner, known_faults.find("\n".join(problems) or text))
    several = len(problems) > 1
    return AttemptEnded(
        outcome="Failed",
        cause=cause,
        message=one_line(f"{len(problems)} problems: {text}" if several else text, 800),
        address=address,
        last_lines=_last_traceback_lines(error),
        problems=_fit_to_status(problems) if several else [],
        signature=fault.name if fault else None,
    )


def is_outage(error: BaseException) -> bool:
    """Whether the storage or the hub is unavailable, so that the same may work later."""
    return any(map(_is_outage, cause_chain(error)))


def _last_traceback_lines(error: BaseException) -> list[str]:
    shown = error_to_trace(error)
    if isinstance(shown, BaseExceptionGroup):
        shown = shown.exceptions[0]
    if not shown:
        return []
    lines = strip_ansi("".join(traceback.format_exception(shown))).splitlines()
    return [line for line in lines if line.strip(" ^~")][-MAX_LAST_LINES:]


def _fit_to_status(problems: list[str]) -> list[str]:
    kept = MAX_PROBLEMS - 1
    if len(problems) <= MAX_PROBLEMS:
        return problems
    return [*problems[:kept], f"and {len(problems) - kept} more, which the log has"]


def _classify(error: BaseException, fault: KnownFault | None) -> tuple[Cause, KnownFault | None]:
    """Returns the error's cause, and the known fault that its text matches unless that is beside the point."""
    if isinstance(error, RetryableError):
        return error.kind, fault
    if is_outage(error):
        return Cause.STORAGE, None
    if not isinstance(error, UserError):
        return fault.cause if fault else Cause.EXCEPTION, fault
    if fault and fault.cause in (Cause.GPU_FAULT, Cause.BAD_SETUP):
        return fault.cause, fault
    return Cause.BAD_SETUP if isinstance(error, SetupError) else Cause.BAD_INPUT, fault


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, RetryableError):
        return error.kind is Cause.STORAGE
    full_or_broken = isinstance(error, OSError) and error.errno in _STORAGE_ERRORS
    status = getattr(getattr(error, "response", None), "status_code", None) or 0
    is_network_error = bool(_NETWORK_ERRORS.fullmatch(type(error).__name__))
    return full_or_broken or is_network_error or status == 429 or status >= 500


def cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, its `__cause__`, the cause of that, and so on."""
    while error:
        yield error
        error = error.__cause__
