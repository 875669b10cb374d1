"""Reads `--set`: the field, and its one or several values."""

import re
from dataclasses import dataclass

from kubectl_nrl.manifest.document import FieldPath, schema_at
from nrl_api.errors import UserError, one_line
from nrl_api.schema import yaml_text
from nrl_api.schema.openapi import dotted

_KEY = r"(?:\\\.|[^.\[\]])+"
# Text in which a comma is ordinary, in the spec and in its pod templates.
_PROSE = re.compile(
    r"spec\.(data\.systemPrompt|(entrypoint|code\.packages)\[\d+\])"
    r"|.*\.(env\[\d+\]\.value|(args|command)\[\d+\])"
    r"|(.*\.)?metadata\.annotations\..+"
    r"|metadata\.name"  # A sweep names its runs by itself.
)
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:''|[^'])*'""", re.DOTALL)


@dataclass(frozen=True)
class Override:
    place: FieldPath
    values: tuple[object, ...]

    @property
    def path(self) -> str:
        return dotted(self.place).removeprefix("spec.")


def parse(setting: str, most: int) -> Override:
    """`A=B`, or `A:=B`, which splits prose too. Refuses more than `most` values."""
    left, equals, raw = setting.partition("=")
    path = left.removesuffix(":")
    if not equals or not re.fullmatch(rf"{_KEY}(\.{_KEY}|\[\d{{1,6}}\]){{0,{yaml_text.MAX_DEPTH}}}", path):
        raise UserError(one_line(f"--set {setting}: write it as training.steps=20 or rewards[0].weight=2"))
    keys = [int(index) if index else key.replace("\\.", ".") for index, key in re.findall(rf"\[(\d+)\]|({_KEY})", path)]
    place = tuple(keys if keys[0] in ("spec", "metadata") else ["spec", *keys])
    flag = f"--set {path}"

    kind = schema_at(place).get("type")
    prose = bool(_PROSE.fullmatch(dotted(place)))
    if prose and path == left:
        return Override(place, (None if raw == "null" else raw.replace("\\,", ","),))
    if kind == "array" and not re.match(r"\s*(\[|- |null|~|$)", raw):
        return Override(place, (raw,))  # Whole, for the error that asks for a list.
    pieces = _split(raw, flag)
    if len(pieces) > most:
        raise UserError(f"{flag}: {len(pieces)} values, but a sweep may have at most {most} runs; split it")
    if len(pieces) > 1:
        pieces = [piece.strip() for piece in pieces]
        if "" in pieces:
            raise UserError(f"{flag}: a value is empty; remove the comma, or write \\, to keep it")
        if kind in ("integer", "number") and any(re.match(r"0\d", piece) for piece in pieces):
            raise UserError(
                one_line(f"{flag}: a comma separates the values of a sweep; write 1000 or 0.001, not {raw}")
            )
    return Override(place, tuple(_value(piece, prose or kind == "string", flag) for piece in pieces))


def _split(raw: str, flag: str) -> list[str]:
    """At commas outside brackets and quotes. As in YAML, a quote opens only where a value begins."""
    pieces = [""]
    depth = 0
    at = 0
    begins = True
    while at < len(raw):
        quoted = _QUOTED.match(raw, at) if begins else None
        token = quoted[0] if quoted else "\\," if raw.startswith("\\,", at) else raw[at]
        at += len(token)
        if token == "\\," and depth:
            raise UserError(f"{flag}: inside brackets a backslash keeps no comma; put that item in quotes")
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += "," if token == "\\," else token
        depth = max(0, depth + (token in ("[", "{")) - (token in ("]", "}")))
        begins = token in ("[", "{", ",") or (token == ":" and depth > 0) or (begins and token.isspace())
    return pieces


def _value(piece: str, is_text: bool, flag: str) -> object:
    # A field of text takes the value as typed: a revision such as 1e5 or a prompt with a colon is no YAML.
    if is_text and piece != "null" and not _QUOTED.fullmatch(piece):
        return piece
    return next((parsed.value for parsed in yaml_text.parse(piece, flag)), None)
