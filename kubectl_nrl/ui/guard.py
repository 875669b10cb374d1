"""Lets in only requests that come from this machine's browser, with the token.

The token is the first part of every path. A cookie would also go to whoever listens on another port of this machine.
"""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")  # An SSH tunnel may have another port.
_REFUSAL = "Open the whole address that kubectl nrl ui printed. It has a new token each time.\n"


class TokenGuard:
    """ASGI middleware that refuses all other requests, and adds security headers to the responses."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_security_headers(Headers(scope=scope)["host"]))
            await send(message)

        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "http":
            await PlainTextResponse(_REFUSAL, 403)(scope, receive, send)
        else:
            await WebSocketClose()(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        path_token = scope["path"].removeprefix("/").partition("/")[0]
        # Streamlit would ask a server on the internet for this machine's address before it refused another origin.
        is_own_origin = _LOOPBACK_HOST.fullmatch(host) and headers.get("origin") in (None, f"http://{host}")
        return bool(is_own_origin) and secrets.compare_digest(path_token.encode(errors="replace"), self._token.encode())


def _security_headers(host: str) -> dict[str, str]:
    """Returns the headers by which the web UI loads nothing from elsewhere, and tells nobody its address."""
    sources = f"'self' ws://{host} data: blob: 'unsafe-inline' 'unsafe-eval'"
    return {
        "Content-Security-Policy": f"default-src {sources}; frame-ancestors 'none'; form-action 'none'",
        "Referrer-Policy": "no-referrer",
    }
