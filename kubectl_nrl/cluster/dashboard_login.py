"""Hands Ray's token to a browser, as the cookie that the dashboard takes.

A cookie goes to every port of its host. So this server only redirects, and the forwarded port still demands the token.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kubectl_nrl.cluster.port_forward import LOOPBACK

_COOKIE = "ray-authentication-token"


@contextmanager
def login_link(token: str, dashboard_url: str) -> Iterator[str]:
    """Serves a link that logs in. It holds a secret of its own, which is worthless once the context ends."""
    path = f"/{secrets.token_urlsafe(24)}"
    cookie = SimpleCookie({_COOKIE: token})[_COOKIE]

    class LoginHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if not secrets.compare_digest(self.path.encode(), path.encode()):
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            self.send_response(HTTPStatus.SEE_OTHER)
            self.send_header("Set-Cookie", f"{cookie.OutputString()}; Path=/; HttpOnly; SameSite=Strict")
            self.send_header("Cache-Control", "no-store")
            self.send_header("Location", dashboard_url)
            self.end_headers()

        def log_message(self, format: str, *arguments: object) -> None:
            """Keeps the browser's requests out of the terminal."""

    with ThreadingHTTPServer((LOOPBACK, 0), LoginHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}{path}"
        finally:
            server.shutdown()
