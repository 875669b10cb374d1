"""Keeps one monitor supplied, from a thread, through a process that can be ended whatever its library does."""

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

ANSWER_SECONDS = 90.0
RETRY_SECONDS = (5.0, 15.0, 60.0, 120.0)  # Each try imports the library anew.
_POINTS_A_REQUEST = 100


class _Down(Exception):
    pass


class MonitorClient:
    def __init__(
        self, name: str, subject: MonitoredRun, history: list[MetricsPoint], note: Callable[[str, str | None], None]
    ) -> None:
        self.name = name
        self._subject = subject
        self._history = history
        self._note = note
        self._news = threading.Event()
        self._finishing = threading.Event()
        self._outcome: Outcome | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._failures = 0
        self._delivered = False
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, name=f"monitor-{name}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._news.set()

    def finish(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._finishing.set()
        self.wake()

    def end_by(self, deadline: float) -> bool:
        """Returns whether everything has arrived."""
        self._thread.join(max(0, deadline - time.monotonic()))
        self._abandoned = True
        self._kill()
        self._thread.join(0.2)
        return self._delivered

    def _run(self) -> None:
        while not self._abandoned:
            last_try = self._finishing.is_set()
            try:
                self._serve()
            except (_Down, OSError) as error:
                if not self._abandoned:
                    self._note(self.name, str(error))
            if last_try or self._delivered:
                return
            self._finishing.wait(RETRY_SECONDS[min(self._failures, len(RETRY_SECONDS) - 1)])
            self._failures += 1

    def _serve(self) -> None:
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
                self._ask({"open": asdict(self._subject)})
                self._ask({"close": self._send_all()})
                self._delivered = True
                self._note(self.name, None)
            finally:
                self._kill()

    def _send_all(self) -> Outcome:
        sent = 0
        while True:
            self._news.clear()
            outcome = self._outcome  # Read first, since no point comes after it.
            while points := self._history[sent : sent + _POINTS_A_REQUEST]:
                self._ask({"send": [asdict(point) for point in points]})
                sent += len(points)
            self._failures = 0
            self._note(self.name, None)
            if outcome:
                return outcome
            self._news.wait()

    def _ask(self, request: Json) -> None:
        assert self._process
        requests = self._process.stdin
        answers = self._process.stdout
        assert requests
        assert answers
        requests.write(json.dumps(request).encode() + b"\n")
        requests.flush()
        poll = select.poll()  # Unlike select(), it takes any descriptor.
        poll.register(answers, select.POLLIN)
        if not poll.poll(ANSWER_SECONDS * 1000):
            raise _Down(f"no answer in {ANSWER_SECONDS:g} s")
        if not (answer := answers.readline()):
            raise _Down("its process has ended")
        if error := json.loads(answer):
            raise _Down(error)

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
