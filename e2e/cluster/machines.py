"""A "machine" is a process tree in Linux namespaces of its own. Ending its first process removes all of it."""

import json
import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster import cgroups
from e2e.cluster.shell import STATE, until

HOME = STATE / "machines"
Command = Sequence[str | Path]


def _start_time(pid: int) -> str | None:
    """Returns what tells a process from a later one with the same id, or None once it has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return None if fields[0] == "Z" else f"{boot}/{fields[19]}"
    return None


@dataclass(frozen=True)
class NamespaceMachine:
    """A process tree that stands in for a machine. Its files and logs are in `home`."""

    name: str

    @property
    def home(self) -> Path:
        return HOME / self.name

    def start(
        self, namespaces: Sequence[str], setup: str, programs: Mapping[str, Command], groups: Sequence[Path] = ()
    ) -> None:
        """Runs the shell code `setup` and then `programs`, each of which is started again whenever it ends."""
        self.home.mkdir(parents=True, exist_ok=True)
        script = ["set -eu", f"cd {shlex.quote(str(self.home))}", setup]
        for name, command in programs.items():
            script.append(f"while :; do {shlex.join(map(str, command))} >>{name}.log 2>&1 || sleep 1; done &")
        (self.home / "boot.sh").write_text("\n".join([*script, "wait", ""]))

        cgroup_joins = [f"echo $$ >{shlex.quote(str(group / 'cgroup.procs'))}" for group in groups]
        unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *(f"--{kind}" for kind in namespaces)]
        boot = shlex.join([*unshare, "tini", "--", "bash", str(self.home / "boot.sh")])
        with (self.home / "boot.log").open("w") as log:
            launcher = subprocess.Popen(
                ["sh", "-ec", "; ".join([*cgroup_joins, f"exec {boot}"])],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
        pid = int(until(f"{self.name} to start; see {log.name}", lambda: children.read_text().strip(), 10, 0.02))
        record = {"pid": pid, "birth": _start_time(pid), "cgroups": list(map(str, groups))}
        (self.home / "process.json").write_text(json.dumps(record))

    def pid(self) -> int | None:
        """Returns the id of its first process, while that is the one we started."""
        with suppress(FileNotFoundError):
            record = json.loads((self.home / "process.json").read_text())
            if record["birth"] and _start_time(record["pid"]) == record["birth"]:
                return int(record["pid"])
        return None

    def enter(self, *namespaces: str) -> list[str]:
        """Returns what to put before a command to run it in these namespaces of the machine."""
        return ["nsenter", f"--target={self.pid()}", *(f"--{kind}" for kind in namespaces)]

    def stop(self) -> None:
        if pid := self.pid():
            os.kill(pid, signal.SIGKILL)
            until(f"{self.name} to end", lambda: not self.pid())
        with suppress(FileNotFoundError):
            for group in json.loads((self.home / "process.json").read_text())["cgroups"]:
                cgroups.remove(Path(group))
