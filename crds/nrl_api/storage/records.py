"""The records in a run directory. Each carries the version of the format."""

from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue

from nrl_api.errors import UserError
from nrl_api.schema.base import Json, Record
from nrl_api.status import MemoryAdjustment

FORMAT_VERSION = 1
DEFAULTS_VERSION = 2  # Rises with each release that changes what the same spec trains.


class AttemptStart(Record):
    """Where an attempt began, and how it differed from the one before."""

    attempt: int
    step: int
    source: str | None = Field(default=None, description="The checkpoint of another run that it began with.")
    changes: dict[str, tuple[JsonValue, JsonValue]] = Field(
        default_factory=dict, description="The old and the new value of each field that changed."
    )
    changed_defaults: list[str] | None = Field(default=None, description="What an upgrade of nrl changed for the run.")
    rewind: str | None = Field(default=None, description="The `spec.resume.rewind` that is done with from here on.")


class RunRecord(Record):
    """The contents of `run.yaml`, which says whose run directory this is and what has run in it."""

    format_version: int
    defaults_version: int = 1
    name: str
    uid: str | None = None
    cluster_id: str | None = Field(default=None, description="The UID of its cluster's namespace kube-system.")
    spec: Json
    versions: dict[str, str]
    fingerprints: dict[str, str]
    hub_commits: dict[str, str] | None = Field(
        default=None, description="The pinned commit of each model and data set from the hub."
    )
    model_folder: str | None = Field(default=None, description="The absolute path of a model that is a folder.")
    history: list[AttemptStart] = Field(default_factory=list)
    exported_step: int | None = None
    memory_adjustments: dict[str, list[MemoryAdjustment]] | None = Field(
        default=None, description="What the run changed to save GPU memory, by a digest of its settings and hardware."
    )


class SourceRecord(Record):
    """The contents of `source.json`, which says what `spec.model.fromRun` has come to."""

    format_version: int = FORMAT_VERSION
    requested: Json = Field(description="`spec.model` as the manifest has it.")
    model: Json = Field(description="`spec.model` as the run uses it.")
    checkpoint: str = Field(description="The folder of the other run's checkpoint.")
    identity: str | None = Field(description="Tells that checkpoint from a later one of the same step.")
    is_converted: bool = Field(description="Whether the checkpoint has become the folder `base-model`.")
    chat_template: str | None = Field(default=None, description="The text of a template taken from the other run.")


class StoredFile(Record):
    """The size and the checksum of one file of a checkpoint."""

    size: int
    sha256: str


class CheckpointManifest(Record):
    """A checkpoint's `manifest.json`. It holds all that a run needs to go on from there, also another run."""

    format_version: int = FORMAT_VERSION
    step: int
    cursor: int = Field(description="Rows taken from the data so far. It starts again after the warm-up.")
    expert_cursor: int = Field(default=0, description="Rows taken from `data.expert` so far.")
    curriculum: Json | None = Field(default=None, description="What `data.curriculum` knows of the rows so far.")
    passed_over: list[int] | None = Field(
        default=None, description="The positions of rows that were still being generated when later ones were learned."
    )
    updates: int = Field(default=0, description="The number of optimizer updates so far.")
    critic_updates: int | None = Field(
        default=None, description="The number of the critic's updates, if it holds a critic."
    )
    reference: Literal["pretrained", "stored"] | None = Field(
        default=None, description="The reference is the model's own weights, or is held here, or was not kept."
    )
    trained_seconds: float = Field(default=0, description="The time that this run put into the steps so far.")
    metrics: dict[str, float] = Field(default_factory=dict, description="The metrics of the step.")
    identity: Json = Field(default_factory=dict, description="What must not change, by the name that an error gives.")
    model_commit: str | None = None
    hub_commits: dict[str, str] | None = Field(
        default=None, description="The pinned commit of each model and data set from the hub."
    )
    files: dict[str, StoredFile] = Field(default_factory=dict, description="Every file of the checkpoint but this one.")


def require_known_format(document: object, path: Path) -> None:
    """Refuses a record that a newer nrl wrote in a format that this one cannot read."""
    version = document.get("formatVersion") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, but this nrl reads up to {FORMAT_VERSION}; upgrade nrl")
