"""The driver's list of the run's paused processes."""

import time
from pathlib import Path
from typing import Protocol

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import PausesUpdate
from nrl_api.status import MAX_PAUSES, Pause
from nrl_pod.debugger import markers
from nrl_trainer.debugging import CLOCK


class Pods(Protocol):
    def pauses(self) -> list[tuple[str, markers.Pause]]: ...

    def release_pauses(self) -> None: ...


class Pauses:
    def __init__(self, folder: Path, channel: Channel) -> None:
        self.current: list[Pause] = []
        self._folder = folder
        self._channel = channel
        self._released_at: dict[tuple[str | None, int], float] = {}

    def look(self, pods: Pods | None) -> None:
        found = [Pause(**pause) for pause in markers.pauses(self._folder)]
        found += [Pause(**pause, address=address) for address, pause in (pods.pauses() if pods else ())]
        self.show(sorted(found, key=lambda pause: (len(pause.who), pause.who)))  # Rank 2 comes before rank 10.

    def show(self, pauses: list[Pause]) -> None:
        CLOCK.set_paused(bool(pauses))
        if pauses[:MAX_PAUSES] != self.current[:MAX_PAUSES]:
            self._channel.send(PausesUpdate(pauses=pauses[:MAX_PAUSES]))
        self.current = pauses

    def release(self, pods: Pods | None) -> None:
        for pause in self.current:
            self._released_at.setdefault((pause.address, pause.pid), time.monotonic())
        markers.release(self._folder)
        if pods and any(pause.address for pause in self.current):
            pods.release_pauses()

    def still_there_after(self, seconds: float) -> Pause | None:
        """One that was released so long ago."""
        now = time.monotonic()
        ages = ((pause, now - self._released_at.get((pause.address, pause.pid), now)) for pause in self.current)
        return next((pause for pause, age in ages if age > seconds), None)
