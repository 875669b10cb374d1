"""The cluster's paths, and helpers that run programs and wait."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CHECKOUT = Path(__file__).resolve().parents[2]
STATE = CHECKOUT / ".cluster"
KUBECONFIG = STATE / "kubeconfig"
WORKSPACE = STATE / "workspace"
_CACHE = "/var/cache" if os.geteuid() == 0 else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
TOOLS = Path(os.environ.get("NRL_TOOLS") or Path(_CACHE, "nrl"))


class ClusterUnavailable(Exception):
    """This machine cannot run a cluster."""


class CommandFailed(Exception):
    """A program exited with an error. The message has the end of its output."""


def run(*command: str | Path, data: str | None = None, env: Mapping[str, str] | None = None) -> str:
    """Runs a program with `data` as its input, and returns its output."""
    words = [str(word) for word in command]
    environment = {**os.environ, **(env or {})}
    result = subprocess.run(words, input=data or "", env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CommandFailed(f"{shlex.join(words)} failed:\n{(result.stdout + result.stderr)[-3000:]}")
    return result.stdout


def succeeds(*command: str | Path) -> bool:
    try:
        run(*command)
    except (CommandFailed, FileNotFoundError):
        return False
    return True


@contextmanager
def background(home: Path, *command: str) -> Iterator[None]:
    """Runs a program during the block, in a process group of its own, so that what it forks ends with it."""
    with (home / "log").open("a") as log:
        process = subprocess.Popen(command, cwd=home, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def kubectl(*arguments: str | Path, data: str | None = None) -> str:
    return run("kubectl", f"--kubeconfig={KUBECONFIG}", *arguments, data=data)


def until(description: str, check: Callable[[], T | None], seconds: float = 120, every: float = 0.3) -> T:
    """Polls `check`, and returns its first true result. A command that fails means "not yet"."""
    deadline = time.monotonic() + seconds
    last_failure = ""
    while time.monotonic() < deadline:
        try:
            if result := check():
                return result
        except CommandFailed as failure:
            last_failure = f": {failure}"
        time.sleep(every)
    raise TimeoutError(f"waited {seconds:.0f} s for {description}{last_failure}")


def announce(step: str) -> None:
    print(f"==> {step}", flush=True)
