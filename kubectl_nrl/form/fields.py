"""A field of the manifest: what it is called, what it takes, and how its value is written as text."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, reduce
from typing import Any

from kubectl_nrl.manifest.document import FieldPath, schema_at
from nrl_api.errors import UserError
from nrl_api.rlrun import TrainingRun
from nrl_api.schema import openapi, yaml_text
from nrl_api.schema.base import Json
from nrl_api.schema.string_types import BUILT_IN_PARTS

_ACRONYMS = ("GPU", "GPUs", "CPU", "FS", "KL", "GAE", "URL", "URI", "TTL")
_SPELLINGS = {word.lower(): word for word in (*_ACRONYMS, "LoRA", "MLflow", "TensorBoard")} | {"wandb": "W&B"}
_MAX_LINE_LENGTH = 1024  # A field that may be longer takes prose.


class FieldKind(Enum):
    """The kind of input that a field needs."""

    SECTION = auto()
    LIST = auto()  # A list of sections.
    SWITCH = auto()
    CHOICE = auto()
    LINE = auto()
    PROSE = auto()
    YAML = auto()  # A mapping with keys of the user's own, or a list of plain values.


@dataclass(frozen=True)
class InvalidYaml:
    """Text that was typed into a YAML field and does not parse. It stays in the form until it is corrected."""

    text: str
    reason: str


@dataclass(frozen=True)
class FormField:
    """A field of the manifest, described by the CRD's schema. `field / key` is a field below it."""

    place: FieldPath  # The keys and indexes that lead to it, such as ("spec", "rewards", 0).

    @cached_property
    def schema(self) -> Json:
        return schema_at(self.place)

    @property
    def path(self) -> str:
        """Its dotted path, such as `spec.rewards[0]`."""
        return openapi.dotted(self.place)

    @property
    def pattern(self) -> str:
        """Its dotted path with `[]` for each index, such as `spec.rewards[]`."""
        return re.sub(r"\[\d+\]", "[]", self.path)

    @property
    def label(self) -> str:
        """Its key in words, such as `GPU type` for `gpuType`."""
        words = [word.lower() for word in re.split("(?=[A-Z])", str(self.place[-1]))]
        label = " ".join(_SPELLINGS.get(word, word) for word in words)
        return label[0].upper() + label[1:]

    @property
    def description(self) -> str:
        return str(self.schema.get("description", ""))

    @property
    def kind(self) -> FieldKind:
        schema = self.schema
        if "properties" in schema:
            return FieldKind.SECTION
        if "properties" in schema.get("items", {}):
            return FieldKind.LIST
        if schema.get("type") in ("object", "array"):
            return FieldKind.YAML
        if schema.get("type") == "boolean":
            return FieldKind.SWITCH if "default" in schema else FieldKind.CHOICE  # Unset may differ from false.
        if "enum" in schema:
            return FieldKind.CHOICE
        return FieldKind.PROSE if schema.get("maxLength", 0) > _MAX_LINE_LENGTH else FieldKind.LINE

    @property
    def is_nested(self) -> bool:
        """Whether it holds other fields, and no value of its own."""
        return self.kind in (FieldKind.SECTION, FieldKind.LIST)

    @property
    def choices(self) -> list[str]:
        """All the values that a choice takes, or the values to suggest for a line."""
        if self.schema.get("type") == "boolean":
            return ["true", "false"]
        return list(self.schema.get("enum") or BUILT_IN_PARTS.get(self.schema.get("pattern", ""), ()))

    @cached_property
    def optional(self) -> bool:
        """Whether a section may be absent. Its presence then means something, even if it is empty."""
        key = self.place[-1]
        if isinstance(key, int):
            return False
        parent_schema = reduce(openapi.child, self.place[:-1], openapi.schema_of(TrainingRun))
        return key not in parent_schema.get("required", ()) and "default" not in openapi.child(parent_schema, key)

    @property
    def parent(self) -> "FormField":
        return FormField(self.place[:-1])

    @property
    def children(self) -> list["FormField"]:
        """The fields of a section. Other kinds have none."""
        return [self / key for key in self.schema.get("properties", ())]

    def __truediv__(self, key: str | int) -> "FormField":
        return FormField((*self.place, key))

    def contains(self, place: FieldPath) -> bool:
        """Whether `place` is this field or lies below it."""
        return place[: len(self.place)] == self.place

    def parse(self, text: str) -> Any:
        """Returns the value that typed text means, or None for a blank.

        Text that is no number stays text, for the spec's model to refuse in its own words.
        """
        if self.kind is FieldKind.PROSE or self.place[-1] == "pattern":
            return text or None  # White space counts here, even on its own.
        if not text.strip():
            return None
        if self.kind is FieldKind.YAML:
            return _parse_yaml(text)
        if self.schema.get("type") == "boolean":
            return text == "true"
        with suppress(ValueError):
            if self.schema.get("type") == "number":
                return float(text)
            if self.schema.get("type") == "integer" or "x-kubernetes-int-or-string" in self.schema:
                return int(text)
        return text.strip()

    def format(self, value: Any) -> str:
        """Returns the text that `parse` reads as this value."""
        if value is None:
            return ""
        if isinstance(value, InvalidYaml):
            return value.text
        if isinstance(value, bool):
            return json.dumps(value)
        return _format_yaml(value) if self.kind is FieldKind.YAML else str(value)


ROOT = FormField(())
SPEC = ROOT / "spec"


def field_at(path: str) -> FormField:
    """Returns the field at a dotted path that has no indexes."""
    return FormField(tuple(path.split(".")))


def _parse_yaml(text: str) -> Any:
    try:
        documents = yaml_text.parse(text, "line")
    except UserError as error:
        return InvalidYaml(text, str(error).replace(":", " ", 1))
    if len(documents) > 1:
        return InvalidYaml(text, "holds several documents; remove the ---")
    return documents[0].value if documents else None


def _format_yaml(value: Any) -> str:
    """Returns a list on one line, and anything else as block YAML."""
    if isinstance(value, list):
        line = json.dumps(value, ensure_ascii=False)
        return line if line.isprintable() else json.dumps(value)
    text = yaml_text.dump(value)
    trimmed = text.removesuffix("...\n").rstrip("\n")
    return trimmed if _parse_yaml(trimmed) == value else text  # A block scalar's last newlines are part of its value.
