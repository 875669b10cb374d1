"""Tells when the container nears its memory limit, at which cgroup v2 kills all of its processes and the agent.

This finds memory that no process shows, such as the buffers of sockets and pipes.
"""

from __future__ import annotations

from pathlib import Path

_OWN_CGROUP = Path("/sys/fs/cgroup")


def is_nearly_full(memory_limit: int, cgroup: Path = _OWN_CGROUP) -> bool:
    """Whether what the kernel cannot reclaim has taken half of the container's headroom above `memory_limit`."""
    try:
        container_limit = int((cgroup / "memory.max").read_text())
        threshold = (memory_limit + container_limit) // 2
        used = int((cgroup / "memory.current").read_text())
        if container_limit <= memory_limit or used <= threshold:
            return False
        words = (cgroup / "memory.stat").read_text().split()
        # If a large file is removed between the readings, its pages must not seem to be in use.
        used = min(used, int((cgroup / "memory.current").read_text()))
    except (OSError, ValueError):  # There is no cgroup v2, or it has no limit.
        return False
    sizes = {words[index]: int(words[index + 1]) for index in range(0, len(words), 2)}
    reclaimable = sizes.get("file", used) - sizes.get("shmem", 0) + sizes.get("slab_reclaimable", 0)
    return used - reclaimable > threshold
