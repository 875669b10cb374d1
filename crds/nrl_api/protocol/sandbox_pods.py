"""What the operator and the trainer tell each other about a run's sandbox pods, by way of the reporter.

    operator ── SandboxRoster: which pods are ready ──▶ reporter ── a file ──▶ trainer
    operator ◀── SandboxDemand, in the summary ──────── reporter ◀── a file ── trainer

A pool has `size` slots with one pod each. Each message is the whole state, so a lost or a repeated one does no harm.
In both, an image of None is the pool's own.
"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Generic, TypeVar

from pydantic import Field, ValidationError

from nrl_api.schema.base import Record
from nrl_api.storage import fs

AGENT_PORT = 8792  # In a sandbox pod.
PROBE_PORT = 8791  # In the head pod, which lets sandboxes in there. So only their own policy can keep them out.
MAX_SLOTS = 1024
MAX_PROBLEM_CHARACTERS = 400
IMAGE_PATTERN = r"^[A-Za-z0-9\[][-A-Za-z0-9_.:/@\]]{0,511}$"

ImageName = Annotated[str, Field(pattern=IMAGE_PATTERN)]
_Message = TypeVar("_Message", bound=Record)


class ReadySandbox(Record):
    """A pod whose agent listens."""

    slot: int
    image: str | None = None
    uid: str  # The agent demands it, so a pod that has since been given this address is not taken for this one.
    address: str


class SlotProblem(Record):
    """Says why a slot has no ready pod."""

    slot: int
    image: str | None = None
    message: str
    final: bool = False  # Whether waiting will not help.


class SandboxRoster(Record):
    """The operator's view of the pool."""

    mark: str = ""  # The reporter gives it back, so the operator can tell whether this roster has arrived.
    ready: list[ReadySandbox] = Field(default_factory=list)
    problems: list[SlotProblem] = Field(default_factory=list)


class SandboxDemand(Record):
    """What the trainer wants of the pool."""

    images: dict[int, ImageName] = Field(default_factory=dict, max_length=MAX_SLOTS)  # By slot, for rows' own images.
    discarded: list[Annotated[str, Field(max_length=64)]] = Field(default_factory=list, max_length=MAX_SLOTS)  # UIDs.


class MessageFile(Generic[_Message]):
    """A file in a channel's folder that holds the newest message of one kind."""

    def __init__(self, path: Path, model: type[_Message]) -> None:
        self._path = path
        self._model = model
        self._data = b""
        self._message: _Message | None = None

    def write(self, message: _Message) -> None:
        fs.replace(self._path, message.model_dump_json(by_alias=True, exclude_none=True).encode())

    def read(self) -> _Message | None:
        """Returns the newest message that was valid, as the same object for as long as the file stays the same."""
        with suppress(FileNotFoundError, ValidationError):
            data = self._path.read_bytes()
            if data != self._data:
                self._data = data
                self._message = self._model.model_validate_json(data)
        return self._message
