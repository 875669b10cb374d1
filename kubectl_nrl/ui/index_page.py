"""Serves Streamlit's index.html so that it is never blank."""

from pathlib import Path
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from streamlit import file_util

# The root is empty until Streamlit's scripts have loaded, and again if they crash.
_FALLBACK_STYLE = """<style>
#root:not(:empty) + #nrl-fallback { display: none; }
#nrl-fallback { margin: 4rem 2.5rem; font: 1rem sans-serif; color: #808080; }
</style>"""
_FALLBACK_MESSAGE = """<p id="nrl-fallback">Loading… If this stays, see that <code>kubectl nrl ui</code> still runs, and
<a href="">reload</a>. The form keeps its values.</p>"""
_ROOT_ELEMENT = '<div id="root"></div>'


class IndexPage:
    """ASGI middleware that answers a browser's navigation. Paths are /TOKEN/PAGE."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        index = Path(file_util.get_static_dir(), "index.html").read_text(encoding="utf-8")
        index = index.replace("</head>", f"{_FALLBACK_STYLE}</head>")
        self._html = index.replace(_ROOT_ELEMENT, _ROOT_ELEMENT + _FALLBACK_MESSAGE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_navigation = scope.get("method") == "GET" and "text/html" in Headers(scope=scope).get("accept", "")
        app = self._response(scope) if is_navigation else self._app
        await app(scope, receive, send)

    def _response(self, scope: Scope) -> Response:
        token, *segments = scope["path"].removeprefix("/").split("/")
        if len(segments) == 1:
            return HTMLResponse(self._html, headers={"Cache-Control": "no-cache"})
        # The scripts have relative addresses, so they are not found from any other depth.
        page = quote(segments[0]) if segments else ""
        query = scope["query_string"].decode("latin-1")
        return RedirectResponse(f"/{token}/{page}?{query}".removesuffix("?"))
