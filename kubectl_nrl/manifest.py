"""Reads a user's manifest, and applies `--set` and `--name`."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from nrl_api import names, schema, text, yaml_text
from nrl_api.errors import UserError, one_line
from nrl_api.rlrun import RLRun, model_for
from nrl_api.schema import Location
from nrl_api.validation import validate

MAX_BYTES = 2**20
# What `kubectl get -o yaml` adds. Passed over, so that a run's own YAML can launch it again.
_SERVER_METADATA = (
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds", "finalizers", "ownerReferences"),
)
_PASSING_ANNOTATIONS = ("kubectl.kubernetes.io/last-applied-configuration", names.HAND_OVER_ANNOTATION)
_KEY = r"(?:\\\.|[^.\[\]])+"


@dataclass(frozen=True)
class Manifest:
    run: RLRun
    folder: Path  # What its relative paths start from.


def load(file: str, settings: Sequence[str] | None = None, name: str | None = None) -> Manifest:
    source = "standard input" if file == "-" else file
    parsed = _the_run(yaml_text.parse(text.decode(_read(file), source), source), source)
    document: Any = parsed.value
    document.pop("status", None)
    if isinstance(metadata := document.get("metadata"), dict):
        for key in _SERVER_METADATA:
            metadata.pop(key, None)
        if isinstance(metadata.get("annotations"), dict):
            for key in _PASSING_ANNOTATIONS:
                metadata["annotations"].pop(key, None)

    flags: dict[tuple[str | int, ...], str] = {}
    for setting in settings or ():
        flags[_apply(document, setting)] = "--set"
    if name is not None:
        flags[_apply(document, f"metadata.name={name}")] = "--name"

    def locate(location: Location) -> str:
        for place, flag in flags.items():
            written = tuple(location) in parsed.lines
            if tuple(location[: len(place)]) == place or (place[: len(location)] == tuple(location) and not written):
                return f"{flag}: "
        return f"{source}:{parsed.line(location)}: "

    run = validate(model_for(document), document, locate)
    return Manifest(run, Path.cwd() if file == "-" else Path(file).absolute().parent)


def _read(file: str) -> bytes:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(one_line(f"cannot read {file}: {error.strerror}")) from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{file}: larger than 1 MiB, so it is no manifest; data goes in a file of its own")
    return data


def _the_run(documents: list[yaml_text.Parsed], source: str) -> yaml_text.Parsed:
    if not documents:
        raise UserError(f"{source}: is empty, but must hold an RLRun")
    if len(documents) > 1:
        raise UserError(f"{source}:{documents[1].line(())}: a second document; the file must hold one RLRun only")
    (only,) = documents
    if not isinstance(only.value, dict):
        raise UserError(f"{source}:{only.line(())}: must be a mapping with apiVersion, kind, metadata and spec")
    if (kind := only.value.get("kind", names.KIND)) != names.KIND:
        raise UserError(one_line(f"{source}:{only.line(['kind'])}: kind: must be {names.KIND}; got {kind}", 300))
    return only


def _apply(document: Any, setting: str) -> tuple[str | int, ...]:
    path, equals, raw = setting.partition("=")
    if not equals or not re.fullmatch(rf"{_KEY}(\.{_KEY}|\[\d{{1,6}}\])*", path):
        raise UserError(one_line(f"--set {setting}: write it as training.steps=20 or rewards[0].weight=2"))
    keys = [int(index) if index else key.replace("\\.", ".") for index, key in re.findall(rf"\[(\d+)\]|({_KEY})", path)]
    place = tuple(keys if keys[0] in ("spec", "metadata") else ["spec", *keys])

    # A field of text takes the value as typed: a revision such as 1e5 or a prompt with a colon is no YAML.
    value: object = raw
    if raw == "null" or reduce(schema.child, place, schema.schema_of(RLRun)).get("type") != "string":
        value = next((parsed.value for parsed in yaml_text.parse(raw, f"--set {path}")), None)

    document.update(_put(document, place, value, f"--set {path}"))
    return place


def _put(parent: Any, place: Location, value: object, flag: str, depth: int = 0) -> Any:
    """Returns `parent` with the value in place, making lists and mappings on the way."""
    if depth == len(place):
        return value
    key, where = place[depth], f"{flag}: {schema.dotted(place[:depth])}"
    kind: Any = list if isinstance(key, int) else dict
    if not isinstance(parent, kind | None):
        raise UserError(one_line(f"{where} is not a {'list' if kind is list else 'mapping'}"))
    if isinstance(key, str):
        mapping = dict(parent or {})
        return mapping | {key: _put(mapping.get(key), place, value, flag, depth + 1)}
    items = list(parent or [])
    if key > len(items):
        raise UserError(one_line(f"{where} has {len(items)} items, so the highest index is {len(items)}"))
    return [*items[:key], _put([*items, None][key], place, value, flag, depth + 1), *items[key + 1 :]]
