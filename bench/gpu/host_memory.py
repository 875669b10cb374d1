"""The peak host memory of a trainer's processes."""

from collections import defaultdict
from contextlib import suppress

import psutil


class HostPeaks:
    """PSS divides shared pages among their processes, so it adds up. It is sampled, and may miss a brief peak."""

    def __init__(self, driver: int) -> None:
        self._driver = psutil.Process(driver)
        self._peaks: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))

    def sample(self) -> None:
        processes = []
        with suppress(psutil.NoSuchProcess):
            processes = [self._driver, *self._driver.children(recursive=True)]
        together = 0
        for process in processes:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It has just ended.
                memory, role = process.memory_full_info(), self._role(process)
                self._raise_to(role, "pss", memory.pss)
                self._raise_to(role, "rss", memory.rss)
                together += memory.pss
        self._raise_to("all", "pss", together)

    def gib(self) -> dict[str, dict[str, float]]:
        return {
            role: {kind: round(size / 2**30, 3) for kind, size in peaks.items()} for role, peaks in self._peaks.items()
        }

    def _raise_to(self, role: str, kind: str, size: int) -> None:
        self._peaks[role][kind] = max(self._peaks[role][kind], size)

    def _role(self, process: psutil.Process) -> str:
        """An actor goes by its class: Rank, or Replica for an engine."""
        if process == self._driver:
            return "driver"
        command = process.cmdline()
        return command[-2] if "ray.actor" in command else "other"
