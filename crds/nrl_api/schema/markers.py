"""Markers by which a spec field declares when it may change and where it applies.

    model: Annotated[Model | None, Changes.NEVER, ReadBy.TRAINER] = Field(...)

Every top-level field has one `Changes` and one `ReadBy`, which a test enforces. The CRD's rules, offline validation,
the note of `launch --local` and the web UI are derived from the markers, so no list of field names is kept by hand.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import get_args, get_origin

from pydantic.fields import FieldInfo

from nrl_api.schema.base import Document


class Changes(Enum):
    """When the API server lets a field of an existing run change."""

    NEVER = auto()
    WHILE_STOPPED = auto()
    LIVE = auto()  # A running attempt takes the change up without a restart.
    REPLICAS_LIVE = auto()  # For a group of pods: `replicas` is `LIVE`, and the rest is `WHILE_STOPPED`.
    PER_FIELD = auto()  # For a section in which every field has a `Changes` of its own.


class ReadBy(Enum):
    """Which kind of run reads a field. A run of the other kind is refused if it sets the field.

    On a section, `TRAINER` covers the nested fields that have a default. One without a default needs its own marker.
    """

    TRAINER = auto()
    ENTRYPOINT = auto()  # A program of the user's own.
    ANY_RUN = auto()  # Inside a `TRAINER` section, it exempts the field.


class Needs(Enum):
    """What a run must have for a field to have any effect. On a section it reaches as far as `ReadBy.TRAINER` does."""

    ROLLOUTS = auto()  # Refused in a run that samples no completions.
    UPDATES = auto()  # Refused outside the modes `train` and `learn`.
    CLUSTER = auto()  # `launch --local` notes that it ignores the field.


class UsedBy(Enum):
    """The part of a run that uses a field. A run without that part is warned if it sets the field, and not refused."""

    OPTIMIZER = auto()  # It runs in the modes that change weights.
    RL_LOSS = auto()  # Likewise, but SFT and DPO have rules of their own for these fields.
    STEPS = auto()  # The mode `evaluate` takes none.
    TRAIN_WORKERS = auto()
    DATA_SETS = auto()  # A run that learns from a buffer may have none.


class Affects(Enum):
    """What must be worked out again when a top-level field is edited."""

    PLACEMENT = auto()  # Whether the run's pods fit the cluster, which the web UI checks.


Marker = Changes | ReadBy | Needs | UsedBy | Affects


@dataclass(frozen=True)
class DeclaredField:
    """A field of a model, or of a section nested in it."""

    path: str  # As a manifest spells it, such as `cluster.computeDomain`.
    names: tuple[str, ...]  # The Python attributes along that path.
    info: FieldInfo


def fields_marked(model: type[Document], marker: Marker) -> list[DeclaredField]:
    """Returns the fields that carry the marker themselves, in the order of their declaration."""
    return [field for field in all_fields(model) if marker in field.info.metadata]


def paths_marked(model: type[Document], marker: Marker) -> list[str]:
    """Returns the dotted paths of the fields that carry the marker themselves."""
    return [field.path for field in fields_marked(model, marker)]


@cache
def all_fields(model: type[Document]) -> tuple[DeclaredField, ...]:
    """Returns the model's fields, each followed by those nested in it. The items of lists are not entered."""
    fields = []
    for name, info in model.model_fields.items():
        key = info.alias or name
        fields.append(DeclaredField(key, (name,), info))
        if section := section_model(info):
            for nested in all_fields(section):
                fields.append(DeclaredField(f"{key}.{nested.path}", (name, *nested.names), nested.info))
    return tuple(fields)


def section_model(info: FieldInfo) -> type[Document] | None:
    """Returns the model of a field that is a section, optional or not, and None for any other field."""
    if get_origin(info.annotation) in (list, dict):
        return None
    for option in get_args(info.annotation) or (info.annotation,):
        if isinstance(option, type) and issubclass(option, Document):
            return option
    return None
