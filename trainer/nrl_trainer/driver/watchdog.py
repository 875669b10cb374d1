"""A thread that looks out for a request to stop, a pod that must leave, a pause and a stall, whatever the loop does."""

import faulthandler
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, Protocol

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
from nrl_trainer.driver.pauses import Pauses, Pods

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.25
_REACT_SECONDS = 3
_RELEASE_SECONDS = 15


class Interrupted(BaseException):
    """The step is given up. It is no Exception, so that a reward's handlers let it through."""


class PodMonitor(Pods, Protocol):
    def look(self) -> bool: ...

    def stacks(self) -> str: ...

    def explain(self, ending: AttemptEnded) -> AttemptEnded: ...


class Watchdog:
    def __init__(
        self, assignment: TrainingJobConfig, channel: Channel, end_now: Callable[[AttemptEnded], NoReturn]
    ) -> None:
        """Made in the main thread."""
        self.stop_time: float | None = None  # When the run was told to stop, on the debugger's clock.
        self.stall: AttemptEnded | None = None
        self._assignment = assignment
        self._channel = channel
        self._end_now = end_now
        self._door = PreStopLock(Path(assignment.door))
        self._limit = assignment.spec.deadlines.stall_seconds
        self._lookout: PodMonitor | None = None
        self._looking = threading.RLock()
        self._doing: tuple[str, float] | None = None  # Until training begins.
        self._interruptible = self._over = self._failing = False
        self._pauses = Pauses(self._door.folder, channel)
        self._gave_way = threading.Event()
        self._door.hold()
        debugging.configure(assignment)
        debugging.register_process(self._door.folder, "The driver")
        signal.signal(signal.SIGUSR1, lambda *_: self.check() if self._interruptible else None)
        start_unstoppable(self._keep, "watch")

    @property
    def stopping(self) -> bool:
        return self.stop_time is not None

    @contextmanager
    def over(self, lookout: PodMonitor) -> Iterator[None]:
        """For as long as Ray is there. What comes after is only the leaving."""
        self._lookout = lookout
        hook.install()  # Again, after Ray's.
        try:
            yield
        finally:
            with self._looking:
                self._over = True
                faulthandler.cancel_dump_traceback_later()
                self._pauses.show([])

    def advance(self, doing: str | None = None) -> None:
        """Something has ended, so the run is not stalled. `doing` names what it waits for next."""
        self._doing = (doing or (self._doing[0] if self._doing else "starting"), debugging.CLOCK.now())

    def post_mortem(self, error: Exception) -> None:
        """For the error that ends the attempt. After it, no pause may hold up the last save."""
        if not (self._over or self._ending):
            debugging.post_mortem(error)
        self._failing = True

    def check(self) -> None:
        if self.stopping or self.stall:
            self.interrupt()

    def interrupt(self) -> NoReturn:
        """In the main thread, to leave the loop after a stop or a stall."""
        self._interruptible = False
        self._gave_way.set()
        raise Interrupted

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For users' code, which knows nothing of `check`."""
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    @property
    def _ending(self) -> bool:
        return self.stopping or self._failing or bool(self.stall)

    def _keep(self) -> None:
        while not self._over:
            with self._looking:
                try:
                    if not self._over:
                        self._look()
                except Exception as error:  # noqa: BLE001 - without this thread, no eviction would be seen
                    log.warning("The watch will look again after %r", error)
            time.sleep(_LOOK_SECONDS)

    def _look(self) -> None:
        if not self.stopping and (why := self._reason_to_stop()):
            self.stop_time = debugging.CLOCK.now()
            _log_without_waiting(why)
        self._channel.heartbeat()
        if hook.enabled():
            self._pauses.look(self._lookout)
        if not self._doing:
            if self.stopping:
                self._end_now(AttemptEnded(outcome="Stopped", message="Stopped before training began"))
            if self._failing:
                self._pauses.release(self._lookout)
            return
        if self._pauses.current:
            self._on_pause()
            return
        # Runs without the interpreter's lock, so it still writes to the log if this thread cannot.
        faulthandler.dump_traceback_later(self._limit)
        doing, since = self._doing
        if debugging.CLOCK.now() - since > self._limit:
            self._on_stall(doing)
        self._signal_main_thread()

    def _reason_to_stop(self) -> str | None:
        if self._door.termination_requested:
            return "The head pod must leave"
        if self._channel.stop_requested:
            return "Asked to stop"
        return "A trainer pod must leave" if self._lookout and self._lookout.look() else None

    def _signal_main_thread(self) -> None:
        if self._interruptible and (self.stopping or self.stall):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _on_pause(self) -> None:
        """A process that goes on can finish its step and save. One that hangs in a command of the user's cannot."""
        faulthandler.cancel_dump_traceback_later()
        if self._ending:
            self._pauses.release(self._lookout)
        if (self.stopping or self.stall) and (stuck := self._pauses.still_there_after(_RELEASE_SECONDS)):
            message = f"Stopped without a new checkpoint. {stuck.who} did not come out of the debugger"
            self._end_now(self.stall or AttemptEnded(outcome="Stopped", message=message))

    def _on_stall(self, doing: str) -> None:
        """If the loop was only waiting for replies or rewards, it can still save."""
        if self.stall:
            self._end_now(self.stall)
        directory = RunDirectory(self._assignment.run_directory)
        file = directory.stacks(self._assignment.attempt)
        text = stacks.collect(self._door.folder) + (self._lookout.stacks() if self._lookout else "")
        # In a thread, since storage that hangs may be the very cause.
        writer = threading.Thread(target=_keep_stacks, args=(directory, file, text), daemon=True)
        writer.start()
        writer.join(_REACT_SECONDS * 10)
        message = f"No progress for {self._limit} s while {doing}; the stacks are in {file}"
        ending = AttemptEnded(outcome="Failed", cause=Cause.STALLED, message=message)
        self._gave_way.clear()
        self.stall = self._lookout.explain(ending) if self._lookout else ending
        self._signal_main_thread()
        if not self._gave_way.wait(_REACT_SECONDS):
            self._end_now(self.stall)
        self.advance()


def _log_without_waiting(message: str) -> None:
    """Output that nothing reads would block the watch, which is what ends a run in that state."""
    writer = threading.Thread(target=log.info, args=(message,), daemon=True)
    writer.start()
    writer.join(_LOOK_SECONDS)


def _keep_stacks(directory: RunDirectory, file: Path, text: str) -> None:
    try:
        directory.write_beside_log(file, text.encode())
    except OSError as error:
        log.error("Cannot write %s (%s), so here are the stacks:\n%s", file, error, text)
