"""Serves the web UI on loopback."""

import importlib
import os
import secrets
import signal
import socket
import threading
from contextlib import closing, suppress

import streamlit as st
import uvicorn
from streamlit.web import bootstrap

from kubectl_nrl.output import terminal
from kubectl_nrl.ui import app, form_api
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.guard import TokenGuard
from kubectl_nrl.ui.index_page import IndexPage
from nrl_api.errors import UserError

# These win over the user's config.toml and environment.
_STREAMLIT_OPTIONS = {
    "browser.gatherUsageStats": False,
    "server.headless": True,
    "server.enableAgentApi": False,
    "server.enableStaticServing": False,
    "server.fileWatcherType": "none",
    "server.disconnectedSessionTTL": 86400,  # The choices on a page outlast a laptop's sleep.
    "client.toolbarMode": "viewer",
    "client.showErrorDetails": "type",  # An exception's words may be Markdown. The terminal gets them.
    "client.showErrorLinks": False,
    "logger.level": "warning",
    "logger.enableRich": False,  # It would print tracebacks to standard output, which has only the address.
    "runner.fastReruns": False,  # Or two threads would work on one session's state.
    "runner.postScriptGC": False,
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": "#1a66c2",
    "theme.dark.primaryColor": "#3f88de",
}


def serve(context: AppContext, port: int) -> None:
    """Prints the web UI's address, and serves it until the process is interrupted."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"--port: cannot listen on {port}: {os.strerror(error.errno or 0)}; leave it out") from None
    token = secrets.token_hex(16)

    def script() -> None:
        app.draw(context)

    streamlit_app = st.App(script, routes=[form_api.mount(context, f"/{token}/form")], on_script_error=app.show_error)
    bootstrap.load_config_options(_STREAMLIT_OPTIONS | {"server.baseUrlPath": token})
    guarded_app = TokenGuard(IndexPage(streamlit_app), token)
    config = uvicorn.Config(guarded_app, log_level="error", proxy_headers=False, timeout_graceful_shutdown=2)
    terminal.say(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
    terminal.note("Open that address. Whoever has it can act as you, so keep it to yourself. Ctrl-C ends the web UI.")
    threading.Thread(target=importlib.import_module, args=["pandas"]).start()  # Or the first chart waits for it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with listener, closing(context), suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
