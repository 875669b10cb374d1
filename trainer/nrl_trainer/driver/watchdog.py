"""A thread that notices a request to stop, a pod that must leave, a pause and a stall, whatever the loop does.

The watchdog only sets `stop_time` or `stall`. The main thread then leaves the loop by `Interrupted`, so that it can
save: at its next `check`, or by SIGUSR1 while it runs the user's code. The watchdog ends the process itself only before
training has begun, or if the main thread does not respond.
"""

import faulthandler
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

from nrl_api.causes import Cause
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.protocol.prestop import PreStopLock
from nrl_api.storage.run_directory import RunDirectory
from nrl_pod import stacks
from nrl_pod.debugger import hook
from nrl_pod.debugger.ide import start_unstoppable
from nrl_trainer import debugging
from nrl_trainer.driver.pauses import PauseTracker, PodMonitor

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_RESPONSE_SECONDS = 3  # For the main thread to leave the loop after a stall.
_WRITE_STACKS_SECONDS = 30
_RELEASE_SECONDS = 15  # For a paused process to go on.


class Interrupted(BaseException):
    """Leaves the loop after a stop or a stall. It is no Exception, so that a reward's handlers let it through."""


class _Activity(NamedTuple):
    description: str  # As in "generating for step 3".
    last_progress: float  # On the clock that stands still during a pause.


class Watchdog:
    """Watches over the attempt from its construction, which must be in the main thread."""

    def __init__(
        self, job_config: TrainingJobConfig, channel: Channel, end_now: Callable[[AttemptEnded], NoReturn]
    ) -> None:
        self.stop_time: float | None = None  # When the run was told to stop, on the clock of `debugging`.
        self.stall: AttemptEnded | None = None
        self._job_config = job_config
        self._channel = channel
        self._end_now = end_now
        self._prestop_lock = PreStopLock(job_config.pod_folder)
        self._stall_seconds = job_config.spec.deadlines.stall_seconds
        self._pods: PodMonitor | None = None
        self._explain: Callable[[AttemptEnded], AttemptEnded] = lambda result: result
        self._poll_lock = threading.RLock()
        self._activity: _Activity | None = None  # None until training begins.
        self._is_interruptible = False
        self._is_finished = False
        self._has_failed = False
        self._pauses = PauseTracker(self._prestop_lock.folder, channel)
        self._loop_was_left = threading.Event()
        self._prestop_lock.hold()
        debugging.configure(job_config)
        debugging.register_process(self._prestop_lock.folder, "The driver")
        signal.signal(signal.SIGUSR1, lambda *_: self.check() if self._is_interruptible else None)
        start_unstoppable(self._poll_until_finished, "watchdog")

    @property
    def stopping(self) -> bool:
        return self.stop_time is not None

    @contextmanager
    def monitoring(self, pods: PodMonitor, explain: Callable[[AttemptEnded], AttemptEnded]) -> Iterator[None]:
        """Watches the worker pods too, for as long as Ray is there. The watchdog's work ends with this context.

        `explain` finds the root cause of a stall.
        """
        self._pods = pods
        self._explain = explain
        hook.install()  # Again, since Ray has installed its own.
        try:
            yield
        finally:
            with self._poll_lock:
                self._is_finished = True
                faulthandler.cancel_dump_traceback_later()
                self._pauses.report([])

    def advance(self, activity: str | None = None) -> None:
        """Records progress, so that the run is not stalled. `activity` names what it does next."""
        previous = self._activity.description if self._activity else "starting"
        self._activity = _Activity(activity or previous, debugging.CLOCK.now())

    def post_mortem(self, error: Exception) -> None:
        """Offers the error that ends the attempt to a debugger. After it, no pause may hold up the last save."""
        if not (self._is_finished or self._is_ending):
            debugging.post_mortem(error)
        self._has_failed = True

    def check(self) -> None:
        """Raises `Interrupted` if the run must stop or has stalled."""
        if self.stopping or self.stall:
            self.interrupt()

    def interrupt(self) -> NoReturn:
        """Leaves the loop. It is called in the main thread."""
        self._is_interruptible = False
        self._loop_was_left.set()
        raise Interrupted

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Lets `Interrupted` be raised at any line, for users' code, which knows nothing of `check`."""
        self._is_interruptible = True
        try:
            yield
        finally:
            self._is_interruptible = False

    @property
    def _is_ending(self) -> bool:
        return self.stopping or self._has_failed or bool(self.stall)

    def _poll_until_finished(self) -> None:
        while not self._is_finished:
            with self._poll_lock:
                try:
                    if not self._is_finished:
                        self._poll()
                except Exception as error:  # noqa: BLE001 - without this thread, no eviction would be seen
                    log.warning("The watchdog will poll again after %r", error)
            time.sleep(_POLL_SECONDS)

    def _poll(self) -> None:
        if not self.stopping and (reason := self._reason_to_stop()):
            self.stop_time = debugging.CLOCK.now()
            _log_without_waiting(reason)
        self._channel.heartbeat()
        if hook.enabled():
            self._pauses.poll(self._pods)
        activity = self._activity
        if not activity:
            if self.stopping:
                self._end_now(AttemptEnded(outcome="Stopped", message="Stopped before training began"))
            if self._has_failed:
                self._pauses.release(self._pods)
            return
        if self._pauses.current:
            self._on_pause()
            return
        # It runs without the interpreter's lock, so it still writes to the log if this thread cannot.
        faulthandler.dump_traceback_later(self._stall_seconds)
        if debugging.CLOCK.now() - activity.last_progress > self._stall_seconds:
            self._on_stall(activity.description)
        self._signal_main_thread()

    def _reason_to_stop(self) -> str | None:
        if self._prestop_lock.termination_requested:
            return "The head pod must leave"
        if self._channel.stop_requested:
            return "Asked to stop"
        if self._pods and self._pods.poll_termination():
            return "A trainer pod must leave"
        return None

    def _signal_main_thread(self) -> None:
        if self._is_interruptible and (self.stopping or self.stall):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _on_pause(self) -> None:
        """Releases the paused processes of a run that is ending, so that it can finish its step and save."""
        faulthandler.cancel_dump_traceback_later()
        if self._is_ending:
            self._pauses.release(self._pods)
        # A process that hangs in a command that the user typed cannot be released.
        if (self.stopping or self.stall) and (stuck := self._pauses.stuck_pause(_RELEASE_SECONDS)):
            message = f"Stopped without a new checkpoint. {stuck.who} did not come out of the debugger"
            self._end_now(self.stall or AttemptEnded(outcome="Stopped", message=message))

    def _on_stall(self, activity: str) -> None:
        """Keeps all stacks, and interrupts the loop, which can still save if it only waited for rollouts or rewards."""
        if self.stall:
            self._end_now(self.stall)
        directory = RunDirectory(self._job_config.run_directory)
        file = directory.stacks(self._job_config.attempt)
        text = stacks.collect(self._prestop_lock.folder) + (self._pods.stacks() if self._pods else "")
        # In a thread, since storage that hangs may be the very cause.
        writer = threading.Thread(target=_write_stacks, args=(directory, file, text), daemon=True)
        writer.start()
        writer.join(_WRITE_STACKS_SECONDS)
        message = f"No progress for {self._stall_seconds} s while {activity}; the stacks are in {file}"
        self._loop_was_left.clear()
        self.stall = self._explain(AttemptEnded(outcome="Failed", cause=Cause.STALLED, message=message))
        self._signal_main_thread()
        if not self._loop_was_left.wait(_RESPONSE_SECONDS):
            self._end_now(self.stall)
        self.advance()


def _log_without_waiting(message: str) -> None:
    """Logs in a thread. Output that nothing reads would block the watchdog, which is what ends a run in that state."""
    writer = threading.Thread(target=log.info, args=(message,), daemon=True)
    writer.start()
    writer.join(_POLL_SECONDS)


def _write_stacks(directory: RunDirectory, file: Path, text: str) -> None:
    try:
        directory.write_beside_log(file, text.encode())
    except OSError as error:
        log.error("Cannot write %s (%s), so here are the stacks:\n%s", file, error, text)
