"""The driver's list of the run's processes that are paused in a debugger."""

import time
from pathlib import Path
from typing import Protocol

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import PausesUpdate
from nrl_api.status import MAX_PAUSES, Pause
from nrl_pod.debugger import markers
from nrl_trainer.debugging import CLOCK


class PodMonitor(Protocol):
    """What the watchdog asks of the worker pods. `NodeAgentGroup` provides it."""

    def poll_termination(self) -> bool:
        """Returns whether a pod that the run cannot do without must leave."""

    def stacks(self) -> str:
        """Returns the stacks of the pods' processes."""

    def pauses(self) -> list[tuple[str, markers.Pause]]:
        """Returns the paused processes, each with the address of its pod."""

    def release_pauses(self) -> None:
        """Lets all paused processes go on."""


class PauseTracker:
    """Reports the paused processes to the status, and stops the deadlines' clock while there are any."""

    def __init__(self, folder: Path, channel: Channel) -> None:
        self.current: list[Pause] = []
        self._folder = folder
        self._channel = channel
        self._released_at: dict[tuple[str | None, int], float] = {}  # By address and process id.

    def poll(self, pods: PodMonitor | None) -> None:
        pauses = [Pause(**pause) for pause in markers.pauses(self._folder)]
        if pods:
            pauses += [Pause(**pause, address=address) for address, pause in pods.pauses()]
        self.report(sorted(pauses, key=lambda pause: (len(pause.who), pause.who)))  # Rank 2 comes before rank 10.

    def report(self, pauses: list[Pause]) -> None:
        CLOCK.set_paused(bool(pauses))
        if pauses[:MAX_PAUSES] != self.current[:MAX_PAUSES]:
            self._channel.send(PausesUpdate(pauses=pauses[:MAX_PAUSES]))
        self.current = pauses

    def release(self, pods: PodMonitor | None) -> None:
        """Lets all paused processes go on."""
        for pause in self.current:
            self._released_at.setdefault((pause.address, pause.pid), time.monotonic())
        markers.release(self._folder)
        if pods and any(pause.address for pause in self.current):
            pods.release_pauses()

    def stuck_pause(self, seconds: float) -> Pause | None:
        """Returns a process that is still paused although it was released over `seconds` ago."""
        now = time.monotonic()
        for pause in self.current:
            if now - self._released_at.get((pause.address, pause.pid), now) > seconds:
                return pause
        return None
