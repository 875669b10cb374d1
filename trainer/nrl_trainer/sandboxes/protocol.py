"""What every kind of sandbox and of pool offers. All methods block, and any thread may call them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class CommandResult:
    """How a command ended. Its own crash, time-out or excess is a result, and no error."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False


class SandboxAccess(Protocol):
    """What workflows and rewards can do in a sandbox. Each method raises `InfrastructureFault` once it is lost."""

    def run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        """Runs a shell's command line, or a program with its arguments, in the sandbox's working folder."""

    def write(self, path: str, data: str | bytes) -> None:
        """Writes a file, and makes the folders above it."""

    def read(self, path: str) -> str:
        """Returns a file's text."""

    def read_bytes(self, path: str) -> bytes:
        """Returns a file's contents."""


class Sandbox(SandboxAccess, Protocol):
    """A clean sandbox, leased until `close`."""

    def expose(self, port: int) -> int:
        """Lets the sandbox reach a port of this process's loopback address, and returns its number there."""

    def close(self) -> None:
        """Ends all of the sandbox's processes, also under a `run` of another thread, and gives it back at once."""


class SandboxPool(Protocol):
    """A run's sandboxes. It can be pickled, and its copies in all processes share the same sandboxes."""

    def acquire(self, image: str | None = None) -> Sandbox:
        """Waits for a free sandbox, first come first served. Without an `image` it is one of `sandbox.image`."""
