"""Parses one `--set` flag into a field and its one or several values."""

import re
from dataclasses import dataclass

from kubectl_nrl.manifest.document import FieldPath, schema_at
from nrl_api.errors import UserError, one_line
from nrl_api.schema import yaml_text
from nrl_api.schema.openapi import dotted

_KEY = r"(?:\\\.|[^.\[\]])+"
_PATH = rf"{_KEY}(\.{_KEY}|\[\d{{1,6}}\]){{0,{yaml_text.MAX_DEPTH}}}"
# The fields, in the spec and in its pod templates, whose text may well hold a comma. There it makes no sweep.
_PROSE_FIELDS = re.compile(
    r"spec\.(data\.systemPrompt|(entrypoint|code\.packages)\[\d+\])"
    r"|.*\.(env\[\d+\]\.value|(args|command)\[\d+\])"
    r"|(.*\.)?metadata\.annotations\..+"
    r"|metadata\.name"  # A sweep names its runs by itself.
)
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:''|[^'])*'""", re.DOTALL)


@dataclass(frozen=True)
class Override:
    """One `--set` flag."""

    field: FieldPath
    values: tuple[object, ...]

    @property
    def label(self) -> str:
        """The field as messages name it, such as `training.seed`."""
        return dotted(self.field).removeprefix("spec.")

    @property
    def is_axis(self) -> bool:
        """Whether it has several values, and so makes a sweep."""
        return len(self.values) > 1


def parse_override(setting: str, max_values: int) -> Override:
    """Parses `A=B`, or `A:=B`, which splits prose at its commas too."""
    target, equals, text = setting.partition("=")
    path = target.removesuffix(":")
    if not equals or not re.fullmatch(_PATH, path):
        raise UserError(one_line(f"--set {setting}: write it as training.steps=20 or rewards[0].weight=2"))
    field = _parse_field(path)
    flag = f"--set {path}"

    field_type = schema_at(field).get("type")
    is_prose = bool(_PROSE_FIELDS.fullmatch(dotted(field)))
    if is_prose and not target.endswith(":"):
        value = None if text == "null" else text.replace("\\,", ",")
        return Override(field, (value,))
    if field_type == "array" and not re.match(r"\s*(\[|- |null|~|$)", text):
        return Override(field, (text,))  # It stays unsplit, for the error that asks for a list.
    texts = _split_at_commas(text, flag)
    if len(texts) > max_values:
        raise UserError(f"{flag}: {len(texts)} values, but a sweep may have at most {max_values} runs; split it")
    if len(texts) > 1:
        texts = [item.strip() for item in texts]
        if "" in texts:
            raise UserError(f"{flag}: a value is empty; remove the comma, or write \\, to keep it")
        if field_type in ("integer", "number") and any(re.match(r"0\d", item) for item in texts):
            raise UserError(
                one_line(f"{flag}: a comma separates the values of a sweep; write 1000 or 0.001, not {text}")
            )
    is_text = is_prose or field_type == "string"
    return Override(field, tuple(_parse_value(item, is_text, flag) for item in texts))


def override_of(path: str, *values: object) -> Override:
    """Returns the override of a field by values that need no parsing."""
    if not re.fullmatch(_PATH, path) or not values:
        raise UserError(one_line(f"{path}: give a field such as training.steps or rewards[0].weight, and a value"))
    return Override(_parse_field(path), values)


def _parse_field(path: str) -> FieldPath:
    """Parses a path such as `rewards[0].weight`, which is under `spec` unless it says otherwise."""
    keys = [int(index) if index else key.replace("\\.", ".") for index, key in re.findall(rf"\[(\d+)\]|({_KEY})", path)]
    if keys[0] not in ("spec", "metadata"):
        keys.insert(0, "spec")
    return tuple(keys)


def _split_at_commas(text: str, flag: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes, and not escaped."""
    values = [""]
    depth = 0
    position = 0
    at_value_start = True  # As in YAML, a quote opens only there.
    while position < len(text):
        if at_value_start and (quoted := _QUOTED.match(text, position)):
            token = quoted[0]
        elif text.startswith("\\,", position):
            token = "\\,"
        else:
            token = text[position]
        position += len(token)

        if token == "\\,":
            if depth:
                raise UserError(f"{flag}: inside brackets a backslash keeps no comma; put that item in quotes")
            values[-1] += ","
        elif token == "," and not depth:
            values.append("")
        else:
            values[-1] += token

        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth = max(0, depth - 1)
        if not token.isspace():
            at_value_start = token in ("[", "{", ",") or (token == ":" and depth > 0)
    return values


def _parse_value(text: str, is_text: bool, flag: str) -> object:
    # A field of text takes the value as typed: a revision such as 1e5 or a prompt with a colon is no YAML.
    if is_text and text != "null" and not _QUOTED.fullmatch(text):
        return text
    documents = yaml_text.parse(text, flag)
    return documents[0].value if documents else None
