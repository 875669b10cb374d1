"""The node agent. It holds its pod's preStop lock, and reports on the pod even when the workers cannot."""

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
    """The faults that a pod has had since its node agent started."""

    oom_kills: int
    xids: list[int]


class NodeAgent:
    """A Ray actor, of which each worker pod has one for as long as the attempt needs the pod."""

    def __init__(self, folder: Path, gpus: bool, mark: str | None = None) -> None:
        """`folder` is the pod folder. `mark` identifies the processes of this attempt's entrypoint, if it has one."""
        self._prestop_lock = PreStopLock(folder)
        self._oom_kills_at_start = _oom_kills()
        self._prestop_lock.hold()
        self._xids = Xids() if gpus else None
        self._mark = mark
        processes.end_leftovers(str(folder), mark)

    def unpack(self, chunks: list[Any]) -> None:
        """Makes this pod's code folder like the head's."""
        import ray

        code_archive.unpack(map(ray.get, chunks), CodeFolder.in_pod_folder(str(self._prestop_lock.folder)).path)

    def end_processes(self) -> None:
        """Kills what the entrypoint's tasks and actors have started in this pod."""
        if self._mark:
            processes.end_marked(self._mark)

    def leaving(self) -> bool:
        """Whether the pod is terminating."""
        return self._prestop_lock.termination_requested

    def stacks(self) -> str:
        return stacks.collect(self._prestop_lock.folder)

    def pauses(self) -> list[markers.Pause]:
        return markers.pauses(self._prestop_lock.folder)

    def release_pauses(self) -> None:
        markers.release(self._prestop_lock.folder)

    def health(self) -> PodHealth:
        return PodHealth(_oom_kills() - self._oom_kills_at_start, self._xids.faults() if self._xids else [])


def _oom_kills() -> int:
    """Returns how many of the pod's processes the kernel has killed for memory.

    Under cgroup v1 the kernel kills one process, and the pod's status shows nothing.
    """
    for file in _MEMORY_EVENTS:
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE):
                return int(count[1])
    return 0
