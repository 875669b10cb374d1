"""Faults of the infrastructure, which must never become a reward or text for the model."""

import errno
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from urllib.parse import urlsplit

from nrl_api.spec.services import Service

_UNAVAILABLE_STATUSES = (502, 503, 504)
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH)
# httpx, aiohttp, requests, urllib3, websockets and openai have no base class in common.
_LOST_CONNECTION_TYPES = re.compile(
    "NetworkError|ConnectTimeout|RemoteProtocolError|ClientOSError|ServerDisconnectedError|ClientPayloadError"
    "|IncompleteRead|ConnectionClosedError"
)


class InfrastructureFault(BaseException):
    """A sandbox, a service or an environment was lost, so the work that used it is done again.

    It is no Exception, so that the handlers of a workflow, a tool or a reward let it through.
    """


def is_lost_service(error: BaseException, services: Sequence[Service] | None) -> bool:
    """Whether the error says that one of the run's services could not be reached, or went away within a call."""
    return _may_concern(error, services) and any(map(_is_lost_connection, _related_errors(error)))


def is_service_timeout(error: BaseException, services: Sequence[Service] | None) -> bool:
    """Whether the error says that one of the run's services did not answer in time.

    Its node may have died, or the model's program may never end. Only another try tells which.
    """
    type_names = (base.__name__ for related in _related_errors(error) for base in type(related).__mro__)
    return _may_concern(error, services) and any(name.endswith(("TimeoutError", "Timeout")) for name in type_names)


def _may_concern(error: BaseException, services: Sequence[Service] | None) -> bool:
    """Whether the run has services, and the error names no other server. Many errors name none."""
    if not services:
        return False
    service_addresses = {urlsplit(os.environ.get(service.variable, "")).netloc for service in services}
    named_addresses = {
        urlsplit(str(url)).netloc for url in _attributes(error, "request.url", "request_info.url", "url")
    }
    named_addresses.discard("")  # urllib3 names only the path.
    return not named_addresses or bool(named_addresses & service_addresses)


def _is_lost_connection(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | socket.gaierror) or getattr(error, "errno", None) in _UNREACHABLE:
        return True
    if any(status in _UNAVAILABLE_STATUSES for status in _attributes(error, "response.status_code", "status")):
        return True
    return any(_LOST_CONNECTION_TYPES.fullmatch(base.__name__) for base in type(error).__mro__)


def _attributes(error: BaseException, *paths: str) -> Iterator[object]:
    """Yields the values at those dotted paths that the error or a related one has."""
    for related in _related_errors(error):
        for path in paths:
            with suppress(AttributeError, RuntimeError):  # httpx raises the second for a request that is not set.
                yield attrgetter(path)(related)


def _related_errors(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, those that it was raised from or in the handling of, and the members of a group."""
    seen: set[int] = set()
    pending = [error]
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            pending += filter(None, [current.__cause__, current.__context__])
            if isinstance(current, BaseExceptionGroup):
                pending += current.exceptions
