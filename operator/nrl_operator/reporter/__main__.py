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
from nrl_operator import logs
from nrl_operator.manifests.containers import REPORTER_PORT
from nrl_operator.manifests.jobs import CHANNELS, PRESTOP_LOCK_FOLDER
from nrl_operator.reporter.attempts import AttemptTracker
from nrl_operator.reporter.server import application

_LINGER_SECONDS = 30


async def _serve() -> None:
    logs.configure("WARNING", form := os.environ.get(logs.FORMAT_VARIABLE, "text"))
    attempts = AttemptTracker(Path(CHANNELS), Path(RAY_PATH), sys.stdout.buffer, as_json=form == "json")
    server = web.AppRunner(application(attempts, os.environ["RAY_AUTH_TOKEN"]), access_log=None, shutdown_timeout=2)
    await server.setup()
    await web.TCPSite(server, port=REPORTER_PORT).start()
    told_to_go = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_go.set)
    await told_to_go.wait()

    # The driver may be saving. Then its last words must reach the operator, which may be moving too.
    door = PreStopLock(Path(PRESTOP_LOCK_FOLDER))
    deadline = time.monotonic()
    while door.held or (attempts.has_unrecorded_ending() and time.monotonic() < deadline):
        deadline = time.monotonic() + _LINGER_SECONDS if door.held else deadline
        await asyncio.sleep(0.2)
    await server.cleanup()


if __name__ == "__main__":
    os.umask(0o002)  # A program may run as another user of our group.
    asyncio.run(_serve())
