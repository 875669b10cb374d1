"""Sends metrics to one monitor from a thread, through a subprocess that can be killed whatever its library does.

After any error the subprocess is replaced, and the new one is sent the whole history again.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from nrl_api.schema.base import Json
from nrl_api.status import Outcome
from nrl_trainer.monitors.protocol import MetricsPoint, MonitoredRun

RESPONSE_SECONDS = 90.0
RETRY_SECONDS = (5.0, 15.0, 60.0, 120.0)  # Each try imports the library anew.
_POINTS_PER_REQUEST = 100


class _MonitorDown(Exception):
    """The subprocess reported an error, ended, or did not respond."""


class MonitorClient:
    """The driver's side of one monitor.

    The driver appends to `history` and calls `notify`. The thread calls `on_status` with the monitor's name and an
    error's text, or None when it is up to date.
    """

    def __init__(
        self,
        name: str,
        run_info: MonitoredRun,
        history: list[MetricsPoint],
        on_status: Callable[[str, str | None], None],
    ) -> None:
        self.name = name
        self._run_info = run_info
        self._history = history
        self._on_status = on_status
        self._has_new_points = threading.Event()
        self._finishing = threading.Event()
        self._outcome: Outcome | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._failures = 0
        self._delivered = False
        self._abandoned = False
        self._thread = threading.Thread(target=self._run_with_retries, name=f"monitor-{name}", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        self._has_new_points.set()

    def finish(self, outcome: Outcome) -> None:
        """Tells the thread to send what is left and to close the monitor. It does not wait."""
        self._outcome = outcome
        self._finishing.set()
        self.notify()

    def join(self, deadline: float) -> bool:
        """Waits until `deadline`, kills the subprocess, and returns whether everything has arrived."""
        self._thread.join(max(0, deadline - time.monotonic()))
        self._abandoned = True
        self._kill()
        self._thread.join(0.2)
        return self._delivered

    def _run_with_retries(self) -> None:
        while not self._abandoned:
            last_try = self._finishing.is_set()
            try:
                self._run_subprocess()
            except (_MonitorDown, OSError) as error:
                if not self._abandoned:
                    self._on_status(self.name, str(error))
            if last_try or self._delivered:
                return
            self._finishing.wait(RETRY_SECONDS[min(self._failures, len(RETRY_SECONDS) - 1)])
            self._failures += 1

    def _run_subprocess(self) -> None:
        with (
            tempfile.TemporaryDirectory(prefix="nrl-monitor-", ignore_cleanup_errors=True) as scratch,
            subprocess.Popen(
                [sys.executable, "-P", "-m", "nrl_trainer.monitors", self.name, scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as self._process,
        ):
            try:
                self._request({"open": asdict(self._run_info)})
                outcome = self._send_until_finished()
                self._request({"close": outcome})
                self._delivered = True
                self._on_status(self.name, None)
            finally:
                self._kill()

    def _send_until_finished(self) -> Outcome:
        sent = 0
        while True:
            self._has_new_points.clear()
            outcome = self._outcome  # Read first, since no point comes after it.
            while points := self._history[sent : sent + _POINTS_PER_REQUEST]:
                self._request({"send": [asdict(point) for point in points]})
                sent += len(points)
            self._failures = 0
            self._on_status(self.name, None)
            if outcome:
                return outcome
            self._has_new_points.wait()

    def _request(self, request: Json) -> None:
        assert self._process
        requests = self._process.stdin
        responses = self._process.stdout
        assert requests
        assert responses
        requests.write(json.dumps(request).encode() + b"\n")
        requests.flush()
        poll = select.poll()  # Unlike select(), it takes any descriptor.
        poll.register(responses, select.POLLIN)
        if not poll.poll(RESPONSE_SECONDS * 1000):
            raise _MonitorDown(f"no answer in {RESPONSE_SECONDS:g} s")
        response = responses.readline()
        if not response:
            raise _MonitorDown("its process has ended")
        if error := json.loads(response):
            raise _MonitorDown(error)

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
