"""Validates a document, and words each fault as one line that names its field."""

import json
import re
import shlex
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.schema import openapi, peer_hints
from nrl_api.schema.base import FieldError, Json, Strict
from nrl_api.schema.openapi import Location
from nrl_api.schema.string_types import EXPECTED

_Model = TypeVar("_Model", bound=Strict)

MAX_FAULTS = 100  # Each costs a search for similar names, and nobody reads thousands.
_TYPES = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


class Fault(NamedTuple):
    """One mistake in a document, with the location of its field."""

    place: tuple[str | int, ...]
    reason: str
    misshapen: bool = False  # An unknown field, or a value of the wrong type.

    def __str__(self) -> str:
        return f"{openapi.dotted(self.place)}: {self.reason}"


def validate(model: type[_Model], document: object, locate: Callable[[Location], str] = lambda _: "") -> _Model:
    """Returns the document as a model, or raises `UserError` with a line for each fault.

    `locate` gives the words to put before a field's path, such as its file and line.
    """
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        lines = [one_line(f"{locate(fault.place)}{fault}") for fault in faults_in(failure, model)]
        if failure.error_count() > MAX_FAULTS:
            lines.append(f"and {failure.error_count() - MAX_FAULTS:,} more mistakes")
        raise UserError(*lines) from None


def faults_in(failure: ValidationError, model: type[Strict]) -> list[Fault]:
    """Rewords pydantic's first `MAX_FAULTS` errors for the author of a manifest."""
    root = openapi.schema_of(model)
    first_errors = failure.errors(include_url=False)[:MAX_FAULTS]
    errors = [(error["type"], _location(error), _reason(error, root)) for error in first_errors]
    unknown_keys = {(place[:-1], reason) for kind, place, reason in errors if kind == "extra_forbidden"}
    faults = []
    for kind, place, reason in errors:
        # A mistyped key is one fault, although it also leaves the right key missing.
        if kind == "missing" and (place[:-1], f"unknown field; did you mean {place[-1]}?") in unknown_keys:
            continue
        faults.append(Fault(place, reason, misshapen=kind in _TYPES or kind == "extra_forbidden"))
    return faults


def _location(error: ErrorDetails) -> tuple[str | int, ...]:
    cause = error.get("ctx", {}).get("error")
    return (*error["loc"], *cause.field.split(".")) if isinstance(cause, FieldError) else error["loc"]


def _reason(error: ErrorDetails, root: Json) -> str:
    kind = error["type"]
    context = error.get("ctx", {})
    value = error["input"]
    shown = one_line(json.dumps(value, ensure_ascii=False, default=str), 80)
    match kind:
        case "missing":
            return "required, but missing"
        case "extra_forbidden":
            return f"unknown field; {_suggest_field(error['loc'], value, root)}"
        case "value_error":
            return str(context["error"])
        case "literal_error":
            choices = reduce(openapi.child, error["loc"], root)["enum"]
            return f"{shown} is not known; {suggestion(str(value), choices)}"
        case "string_pattern_mismatch":
            return f"must be {EXPECTED[context['pattern']]}; got {shown}"
        case "string_too_long":
            return f"may have at most {context['max_length']} characters, but has {len(value)}"
        case "string_type" if isinstance(value, bool | int | float):
            return f"must be text, but YAML reads it as {shown}; put it in quotes"
        case "list_type" if error["loc"][-1] == "entrypoint" and isinstance(value, str):
            return f"must be a list, since no shell reads it; write {_as_list(value)}"
        case _ if kind in _TYPES:
            return f"must be {_TYPES[kind]}; got {shown}"
    return f"{error['msg'].replace('Input should', 'must').lower()}; got {shown}"


def _as_list(command: str) -> str:
    """Suggests a command as a list: its words, or a call of `sh` if it needs a shell after all."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    if words and (re.search(r"[|&;<>$`*\n]", command.strip()) or "=" in words[0]):
        words = ["sh", "-c", command]
    return json.dumps(words or ["python", "train.py"], ensure_ascii=False)


def _suggest_field(location: Location, value: object, root: Json) -> str:
    """Suggests our name for another framework's setting, a similar sibling, or the only such field elsewhere."""
    key = str(location[-1])
    siblings = reduce(openapi.child, location[:-1], root)["properties"]
    is_respelled_sibling = peer_hints.normalized(key) in map(peer_hints.normalized, siblings)
    is_in_run_spec = location[0] == "spec" and "algorithm" in openapi.child(root, "spec").get("properties", ())
    if is_in_run_spec and not is_respelled_sibling:
        keys = [part for part in location[1:] if isinstance(part, str)]
        if keys and (peer_hint := peer_hints.hint(keys, value)):
            return peer_hint
    sibling_hint = suggestion(key, siblings)
    elsewhere = [path for path, _, _ in openapi.fields(root) if path.rpartition(".")[2] == key]
    if sibling_hint.startswith("choose") and len(elsewhere) == 1:
        return f"did you mean {elsewhere[0]}?"
    return sibling_hint
