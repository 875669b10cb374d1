"""`python -m nrl_operator.reporter`."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

from aiohttp import web

from nrl_api.protocol.prestop import PreStopLock
from nrl_api.spec.pods import RAY_PATH
from nrl_api.storage import fs
from nrl_operator import logs
from nrl_operator.manifests.containers import REPORTER_PORT
from nrl_operator.manifests.jobs import CHANNELS, PRESTOP_LOCK_FOLDER
from nrl_operator.reporter.attempts import AttemptTracker
from nrl_operator.reporter.server import application

_LINGER_SECONDS = 30


async def _serve() -> None:
    log_format = os.environ.get(logs.FORMAT_VARIABLE, "text")
    logs.configure("WARNING", log_format)
    attempts = AttemptTracker(Path(CHANNELS), Path(RAY_PATH), sys.stdout.buffer, as_json=log_format == "json")
    server = web.AppRunner(application(attempts, os.environ["RAY_AUTH_TOKEN"]), access_log=None, shutdown_timeout=2)
    await server.setup()
    await web.TCPSite(server, port=REPORTER_PORT).start()

    terminating = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminating.set)
    await terminating.wait()
    await _linger(attempts)
    await server.cleanup()


async def _linger(attempts: AttemptTracker) -> None:
    """Waits while the driver saves, and then for its result to reach the operator, which may be moving too."""
    prestop_lock = PreStopLock(Path(PRESTOP_LOCK_FOLDER))
    deadline = time.monotonic()
    while prestop_lock.held or (attempts.has_unrecorded_result() and time.monotonic() < deadline):
        if prestop_lock.held:
            deadline = time.monotonic() + _LINGER_SECONDS
        await asyncio.sleep(0.2)


if __name__ == "__main__":
    fs.share_new_files_with_group()
    asyncio.run(_serve())
