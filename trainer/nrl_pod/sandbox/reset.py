"""Returns the sandbox to its first state after a lease, and checks that it is in that state."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import resource
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from . import confinement, folders, processes
from .confinement import Unsafe

_KERNEL_FILESYSTEMS = ("proc", "sysfs", "cgroup", "cgroup2")
_MAX_WATCHED_FILES = 2000
_FS_IOC_GETFLAGS = 0x80086601
_FS_INDEX_FLAG = 0x1000  # ext4 sets it by itself on a folder that has grown.
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_EPHEMERAL_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


class Baseline:
    """The sandbox's state before its first lease."""

    def __init__(self, writable_folders: list[str], own_ports: Iterable[int], has_own_network: bool) -> None:
        self._modes = {folder: stat.S_IMODE(Path(folder).stat().st_mode) for folder in writable_folders}
        self._attributes = {folder: _extended_attributes(folder) for folder in writable_folders}
        self._own_ports = set(own_ports)
        self._has_own_network = has_own_network
        self._obstacle = None
        try:
            self._state = self._observe()
        except Unsafe as error:
            self._obstacle = error

    async def restore(self) -> None:
        """Removes what programs have left, once they have all ended. Raises Unsafe if something may remain."""
        if self._obstacle:
            raise self._obstacle
        processes.remove_shared_memory()
        try:
            for folder in self._modes:
                await folders.in_slices(folders.wipe(folder))
                self._restore_folder(folder)
            state = self._observe()
        except OSError as error:
            raise Unsafe(f"the sandbox cannot be wiped: {error.strerror}") from error
        changed = [name for name in {**self._state, **state} if state.get(name) != self._state.get(name)]
        if changed:
            raise Unsafe(f"the last lease has changed {' and '.join(changed)}")

    def _restore_folder(self, folder: str) -> None:
        for name in _extended_attributes(folder).keys() - self._attributes[folder].keys():
            os.removexattr(folder, name)
        if stat.S_IMODE(Path(folder).stat().st_mode) != self._modes[folder]:
            Path(folder).chmod(self._modes[folder])
        os.utime(folder)

    def _observe(self) -> dict[str, object]:
        """Returns all that a program could have changed, by a name for messages."""
        limit_kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
        state: dict[str, object] = {
            "the agent's resource limits": [resource.getrlimit(kind) for kind in limit_kinds],
            "the agent's priority": (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
            "the agent's cores": os.sched_getaffinity(0),
            "the processes": processes.program_pids(),
            "the shared memory": confinement.shared_memory_segments(),
            "the ports in use": self._lingering_ports() if self._has_own_network else None,
        }
        for mount in confinement.mounts().values():
            if mount.path in self._modes:
                state[mount.path] = _folder_state(mount.path)
            elif mount.is_writable and mount.filesystem not in _KERNEL_FILESYSTEMS:
                state[mount.path] = _change_times(mount.path)
        return state

    def _lingering_ports(self) -> set[int]:
        """Returns the ports that a closed connection still holds. For a minute, a server could not bind to them."""
        first_ephemeral = int(_EPHEMERAL_PORTS.read_text().split()[0]) if _EPHEMERAL_PORTS.exists() else 32768
        rows = [row for table in _SOCKET_TABLES if table.exists() for row in table.read_text().splitlines()[1:]]
        ports = {int(row.split()[1].rpartition(":")[2], 16) for row in rows}
        return {port for port in ports if port < first_ephemeral} - self._own_ports


def _folder_state(folder: str) -> object:
    status = Path(folder).stat()
    flags = 0
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Not all filesystems have flags.
        flags, _ = struct.unpack("II", fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, bytes(8)))
    names = os.listdir(descriptor)  # noqa: PTH208
    os.close(descriptor)
    return names, status.st_mode, status.st_uid, status.st_gid, flags & ~_FS_INDEX_FLAG, _extended_attributes(folder)


def _change_times(mount_path: str) -> object:
    """Returns when each writable file of a mount that is not wiped, such as /dev/termination-log, last changed."""
    try:
        root = folders.Entry(None, mount_path, Path(mount_path).stat())
    except OSError:  # It is hidden, also from programs.
        return None
    below = folders.walk(mount_path) if stat.S_ISDIR(root.status.st_mode) else ()
    times = {}
    with contextlib.suppress(folders.TooDeep):
        for count, entry in enumerate(itertools.chain([root], below)):
            if count > _MAX_WATCHED_FILES:
                break
            is_file_or_folder = stat.S_ISREG(entry.status.st_mode) or stat.S_ISDIR(entry.status.st_mode)
            is_ours = entry.status.st_uid == os.getuid()
            if is_ours or (is_file_or_folder and os.access(entry.name, os.W_OK, dir_fd=entry.parent)):
                times[entry.status.st_ino] = (entry.status.st_ctime_ns, entry.status.st_size)
        else:
            return times
    raise Unsafe(f"{mount_path} is writable, and has too many files to check; mount it read-only")


def _extended_attributes(folder: str) -> dict[str, bytes]:
    try:
        names = os.listxattr(folder)
    except OSError:  # Not all filesystems have them.
        return {}
    return {name: os.getxattr(folder, name) for name in names}
