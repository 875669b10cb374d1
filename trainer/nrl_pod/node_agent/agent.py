"""A small actor in each worker pod. It keeps the pod while the run needs it, and answers when the ranks cannot."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_api.protocol.prestop import PreStopLock
from nrl_api.storage.code_folder import CodeFolder
from nrl_pod import processes, stacks
from nrl_pod.debugger import markers
from nrl_pod.node_agent import code_archive
from nrl_pod.node_agent.xids import Xids

_MEMORY_EVENTS = (Path("/sys/fs/cgroup/memory.events"), Path("/sys/fs/cgroup/memory/memory.oom_control"))


@dataclass(frozen=True)
class PodHealth:
    """Since the sentinel began."""

    oom_kills: int
    xids: list[int]


class NodeAgent:
    def __init__(self, folder: Path, gpus: bool, mark: str | None = None) -> None:
        """`mark` is that of this attempt's program, if it has one."""
        self._door = PreStopLock(folder)
        self._kills = _oom_kills()
        self._door.hold()
        self._xids = Xids() if gpus else None
        self._mark = mark
        processes.end_leftovers(str(folder), mark)

    def unpack(self, chunks: list[Any]) -> None:
        """Makes this pod's code folder like the head's."""
        import ray

        code_archive.unpack(map(ray.get, chunks), CodeFolder.in_pod_folder(str(self._door.folder)).path)

    def end_processes(self) -> None:
        if self._mark:
            processes.end_marked(self._mark)

    def leaving(self) -> bool:
        return self._door.termination_requested

    def stacks(self) -> str:
        return stacks.collect(self._door.folder)

    def pauses(self) -> list[markers.Pause]:
        return markers.pauses(self._door.folder)

    def release_pauses(self) -> None:
        markers.release(self._door.folder)

    def health(self) -> PodHealth:
        return PodHealth(_oom_kills() - self._kills, self._xids.faults() if self._xids else [])


def _oom_kills() -> int:
    """Under cgroup v1 the kernel kills one process, and the pod's status shows nothing."""
    for file in _MEMORY_EVENTS:
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE):
                return int(count[1])
    return 0
