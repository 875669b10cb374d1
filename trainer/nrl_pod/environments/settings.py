"""What the trainer tells an environment's server."""

from dataclasses import dataclass
from typing import Any

MAX_MESSAGE_BYTES = 2**27  # Of one line of JSON between a server and an episode worker.


@dataclass(frozen=True)
class ServerSettings:
    """The part of a spec that decides what a server does."""

    kind: str
    name: str
    args: dict[str, Any]
    allow_egress: bool
    num_tasks: int  # One more than the highest number of a task that the run's generated rows name.
    has_sandboxes: bool
    renderer: str | None
    template_args: dict[str, Any] | None


class SettingsError(Exception):
    """A fault of the manifest, which is reported without a traceback. It begins with the field, as in `args: ...`."""
