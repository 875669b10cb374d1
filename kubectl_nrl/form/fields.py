"""A field of the manifest: what it is called, what it takes, and how its value reads as text."""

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

_CAPITALS = {
    word.lower(): word for word in ("GPU", "GPUs", "CPU", "FS", "KL", "GAE", "URL", "URI", "TTL", "LoRA", "MLflow")
}
_CAPITALS |= {"tensorboard": "TensorBoard", "wandb": "W&B"}
_LINE_LENGTH = 1024  # A field that may be longer takes prose.


class FieldKind(Enum):
    SECTION = auto()
    LIST = auto()  # Of sections.
    SWITCH = auto()
    CHOICE = auto()
    LINE = auto()
    PROSE = auto()
    YAML = auto()  # A mapping with keys of the user's own, or a list of plain values.


@dataclass(frozen=True)
class InvalidYaml:
    """What was typed for a field of YAML. It stays in the form until it is mended."""

    text: str
    reason: str


@dataclass(frozen=True)
class FormField:
    place: FieldPath

    @cached_property
    def node(self) -> Json:
        return schema_at(self.place)

    @property
    def path(self) -> str:
        return openapi.dotted(self.place)

    @property
    def pattern(self) -> str:
        """Its path, with `[]` for each index."""
        return re.sub(r"\[\d+\]", "[]", self.path)

    @property
    def label(self) -> str:
        words = [_CAPITALS.get(word.lower(), word.lower()) for word in re.split("(?=[A-Z])", str(self.place[-1]))]
        return " ".join([words[0][0].upper() + words[0][1:], *words[1:]])

    @property
    def description(self) -> str:
        return str(self.node.get("description", ""))

    @property
    def kind(self) -> FieldKind:
        node = self.node
        if "properties" in node:
            return FieldKind.SECTION
        if "properties" in node.get("items", {}):
            return FieldKind.LIST
        if node.get("type") in ("object", "array"):
            return FieldKind.YAML
        if node.get("type") == "boolean":
            return FieldKind.SWITCH if "default" in node else FieldKind.CHOICE  # Unset may differ from false.
        if "enum" in node:
            return FieldKind.CHOICE
        return FieldKind.PROSE if node.get("maxLength", 0) > _LINE_LENGTH else FieldKind.LINE

    @property
    def choices(self) -> list[str]:
        """All that it takes, if it is a choice. A line may have some to suggest."""
        if self.node.get("type") == "boolean":
            return ["true", "false"]
        return list(self.node.get("enum") or BUILT_IN_PARTS.get(self.node.get("pattern", ""), ()))

    @cached_property
    def optional(self) -> bool:
        """Whether a section may be absent. To be there, even empty, then means something."""
        parent = reduce(openapi.child, self.place[:-1], openapi.schema_of(TrainingRun))
        if isinstance(key := self.place[-1], int):
            return False
        return key not in parent.get("required", ()) and "default" not in openapi.child(parent, key)

    @property
    def children(self) -> list["FormField"]:
        return [self / key for key in self.node.get("properties", ())]

    def __truediv__(self, key: str | int) -> "FormField":
        return FormField((*self.place, key))

    def holds(self, place: FieldPath) -> bool:
        return place[: len(self.place)] == self.place

    def parse(self, text: str) -> Any:
        """None for a blank. Text that is no number stays text, for the model to refuse in its own words."""
        if self.kind is FieldKind.PROSE or self.place[-1] == "pattern":
            return text or None  # White space counts here, even on its own.
        if not text.strip():
            return None
        if self.kind is FieldKind.YAML:
            return _yaml(text)
        if self.node.get("type") == "boolean":
            return text == "true"
        with suppress(ValueError):
            if self.node.get("type") == "number":
                return float(text)
            if self.node.get("type") == "integer" or "x-kubernetes-int-or-string" in self.node:
                return int(text)
        return text.strip()

    def text(self, value: Any) -> str:
        if isinstance(value, InvalidYaml):
            return value.text
        if isinstance(value, bool):
            return json.dumps(value)
        if value is None or self.kind is not FieldKind.YAML:
            return "" if value is None else str(value)
        if not isinstance(value, list):
            text = yaml_text.dump(value)
            return short if _yaml(short := text.removesuffix("...\n").rstrip("\n")) == value else text
        line = json.dumps(value, ensure_ascii=False)
        return line if line.isprintable() else json.dumps(value)


ROOT = FormField(())
SPEC = ROOT / "spec"


def field_at(path: str) -> FormField:
    """By a path without indexes."""
    return FormField(tuple(path.split(".")))


def _yaml(text: str) -> Any:
    try:
        documents = yaml_text.parse(text, "line")
    except UserError as error:
        return InvalidYaml(text, str(error).replace(":", " ", 1))
    if len(documents) > 1:
        return InvalidYaml(text, "holds several documents; remove the ---")
    return documents[0].value if documents else None
