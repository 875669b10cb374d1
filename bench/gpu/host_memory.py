"""The peak host memory of a trainer's processes."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil


class HostPeaks:
    """Samples the memory of a driver and its children, and so may miss a brief peak.

    PSS divides shared pages among their processes, so it adds up.
    """

    def __init__(self, driver: int) -> None:
        self._driver = psutil.Process(driver)
        self._peaks: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))

    def sample(self) -> None:
        processes = []
        with suppress(psutil.NoSuchProcess):
            processes = [self._driver, *self._driver.children(recursive=True)]
        together = Counter[str]()
        for process in processes:
            with suppress(psutil.Error, OSError):  # It has just ended.
                sizes = _sizes(process.pid)
                self._raise_to(self._role(process), sizes)
                together.update({kind: size for kind, size in sizes.items() if kind != "rss"})
        self._raise_to("all", together)

    def gib(self) -> dict[str, dict[str, float]]:
        return {
            role: {kind: round(size / 2**30, 3) for kind, size in peaks.items()} for role, peaks in self._peaks.items()
        }

    def _raise_to(self, role: str, sizes: dict[str, int]) -> None:
        for kind, size in sizes.items():
            self._peaks[role][kind] = max(self._peaks[role][kind], size)

    def _role(self, process: psutil.Process) -> str:
        """The name to report a process under. An actor goes by its class, such as `TrainWorker`."""
        if process == self._driver:
            return "driver"
        command = process.cmdline()
        return command[-2] if "ray.actor" in command else "other"


def _sizes(pid: int) -> dict[str, int]:
    """A process's memory in bytes. `unreclaimable` leaves out mapped files, as the preflight's estimate does."""
    rollup = Path(f"/proc/{pid}/smaps_rollup")
    text = (rollup if rollup.exists() else rollup.with_name("smaps")).read_text()  # Sandboxes may lack the first.
    fields = Counter[str]()
    for name, kib in re.findall(r"^(\w+): +(\d+) kB$", text, re.MULTILINE):
        fields[name] += int(kib) * 1024
    unreclaimable = fields["Pss_Anon"] + fields["Pss_Shmem"] if "Pss_Anon" in fields else fields["Anonymous"]
    return {"rss": fields["Rss"], "pss": fields["Pss"], "unreclaimable": unreclaimable}
