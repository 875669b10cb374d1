"""Compares specs by what they mean: a default that one of them spells out is no difference."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pydantic import ValidationError

from kubectl_nrl.manifest.document import FieldPath
from nrl_api.errors import one_line
from nrl_api.redaction.secret_names import HIDDEN, without_secrets
from nrl_api.schema import openapi
from nrl_api.schema.base import Json
from nrl_api.spec.training_spec import spec_model_for


def between(specs: Sequence[Json]) -> dict[str, list[str | None]]:
    """Returns the fields that differ, each with its value in every spec, or None where a spec has no such field.

    Secrets are compared where they are known, but are returned masked.
    """
    filled = [_with_defaults(spec) | {"suspend": False} for spec in specs]
    unmasked = _values_by_field(filled)
    masked = _values_by_field([without_secrets(spec) for spec in filled])
    differences = {}
    for field, values in masked.items():
        real_values = {value for value in unmasked.get(field, ()) if HIDDEN not in str(value)}
        if len(set(values)) > 1 or len(real_values) > 1:
            differences[field] = values
    return differences


def describe(old_spec: Json, new_spec: Json, ignored: tuple[str, ...] = ()) -> list[str]:
    """Returns a line for each field that differs, but for the `ignored` sections. A snapshot counts as one field."""
    lines = []
    for path, values in between([old_spec, new_spec]).items():
        before, after = ("unset" if value is None else one_line(value, 80) for value in values)
        if path == "code.snapshot":
            lines.append("the project's code or local data")
        elif path.partition(".")[0] not in ignored:
            lines.append(f"{path}: {before} -> {after}")
    return lines


def _values_by_field(specs: Sequence[Json]) -> dict[str, list[str | None]]:
    flat_specs = [dict(_flatten(spec, ())) for spec in specs]
    fields = dict.fromkeys(field for spec in flat_specs for field in spec)
    return {field: [spec.get(field) for spec in flat_specs] for field in fields}


def _with_defaults(spec: Json) -> Json:
    with suppress(ValidationError):  # A newer nrl may have written it.
        return spec_model_for(spec).model_validate(spec).document()
    return spec


def _flatten(value: object, path: FieldPath) -> Iterator[tuple[str, str]]:
    """Yields the dotted path and the text of each leaf. A list of scalars is one leaf."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten(item, (*path, str(key)))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flatten(item, (*path, index))
    else:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        yield openapi.dotted(path), text
