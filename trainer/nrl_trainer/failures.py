"""From an exception to the cause that the operator acts on. Imports nothing heavy, as that may be what failed."""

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


def unwrap(error: BaseException) -> BaseException:
    """Ray wraps what an actor raised."""
    inner = getattr(error, "cause", None)
    return inner if isinstance(inner, BaseException) else error


def error_to_trace(error: BaseException) -> BaseException | None:
    """The part that deserves a traceback."""
    return error.__cause__ if isinstance(unwrap(error), UserError) else error


def describe(error: BaseException) -> AttemptEnded:
    inner = unwrap(error)
    shown = error_to_trace(error)
    text = str(inner) if isinstance(inner, UserError) else f"{type(inner).__name__}: {inner}"
    address = re.search(r"\bip(?:=|: )([0-9a-f.:]+)", str(error)) if inner is not error or "Actor" in text else None
    if not isinstance(inner, UserError) and (quoted := _QUOTED_SETUP_ERROR.search(text)):
        inner = SetupError(quoted[1])
        text = quoted[1]
    problems = [one_line(problem) for problem in inner.problems] if isinstance(inner, UserError) else []
    cause, signature = _cause(inner, known_faults.find("\n".join(problems) or text))
    shown = shown.exceptions[0] if isinstance(shown, BaseExceptionGroup) else shown
    lines = strip_ansi("".join(traceback.format_exception(shown))).splitlines() if shown else []
    several = len(problems) > 1
    return AttemptEnded(
        outcome="Failed",
        cause=cause,
        message=one_line(f"{len(problems)} problems: {text}" if several else text, 800),
        address=address[1] if address else inner.address if isinstance(inner, RetryableError) else None,
        last_lines=[line for line in lines if line.strip(" ^~")][-MAX_LAST_LINES:],
        problems=_bounded(problems) if several else [],
        signature=signature.name if signature else None,
    )


def is_outage(error: BaseException) -> bool:
    """Whether the storage or the hub is away, so that the same may work later."""
    return any(map(_is_outage, cause_chain(error)))


def _bounded(problems: list[str]) -> list[str]:
    kept = MAX_PROBLEMS - 1
    if len(problems) <= MAX_PROBLEMS:
        return problems
    return [*problems[:kept], f"and {len(problems) - kept} more, which the log has"]


def _cause(error: BaseException, signature: KnownFault | None) -> tuple[Cause, KnownFault | None]:
    if isinstance(error, RetryableError):
        return error.kind, signature
    if is_outage(error):
        return Cause.STORAGE, None
    if not isinstance(error, UserError):
        return signature.cause if signature else Cause.EXCEPTION, signature
    if signature and signature.cause in (Cause.GPU_FAULT, Cause.BAD_SETUP):
        return signature.cause, signature
    return Cause.BAD_SETUP if isinstance(error, SetupError) else Cause.BAD_INPUT, signature


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, RetryableError):
        return error.kind is Cause.STORAGE
    full_or_broken = isinstance(error, OSError) and error.errno in _STORAGE_ERRORS
    status = getattr(getattr(error, "response", None), "status_code", None) or 0
    return full_or_broken or bool(_NETWORK_ERRORS.fullmatch(type(error).__name__)) or status == 429 or status >= 500


def cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
