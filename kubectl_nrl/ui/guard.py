"""Lets in only requests that come from this machine's browser, with the token.

The token is the first part of every path. A cookie would also go to whoever listens on another port of this machine.
"""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")  # Any port, since an SSH tunnel may have another.
_REFUSAL = "Open the whole address that kubectl nrl ui printed. It has a new token each time.\n"


class TokenGuard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_sealed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_seals(Headers(scope=scope)["host"]))
            await send(message)

        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send_sealed)
        else:
            refusal = PlainTextResponse(_REFUSAL, 403) if scope["type"] == "http" else WebSocketClose()
            await refusal(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        first = scope["path"].removeprefix("/").partition("/")[0]
        # Streamlit would ask a server on the internet for this machine's address before it refused another origin.
        ours = _HOST.fullmatch(host) and headers.get("origin") in (None, f"http://{host}")
        return bool(ours) and secrets.compare_digest(first.encode(errors="replace"), self._token.encode())


def _seals(host: str) -> dict[str, str]:
    """The page loads nothing from elsewhere, and tells nobody its address."""
    sources = f"'self' ws://{host} data: blob: 'unsafe-inline' 'unsafe-eval'"
    return {
        "Content-Security-Policy": f"default-src {sources}; frame-ancestors 'none'; form-action 'none'",
        "Referrer-Policy": "no-referrer",
    }
