"""How specs differ in what they mean: a default that one of them spells out is no difference."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pydantic import ValidationError

from nrl_api.redaction.secret_names import HIDDEN, without_secrets
from nrl_api.schema import openapi
from nrl_api.schema.base import Json
from nrl_api.spec.root import spec_model_for


def between(specs: Sequence[Json]) -> dict[str, list[str | None]]:
    """Each one's value by the field's path, or None where it has no such field."""
    filled = [_filled(spec) | {"suspend": False} for spec in specs]
    shown = _by_path([without_secrets(spec) for spec in filled])
    known = {path: {each for each in some if HIDDEN not in str(each)} for path, some in _by_path(filled).items()}
    return {path: some for path, some in shown.items() if len(set(some)) > 1 or len(known.get(path, ())) > 1}


def _by_path(specs: Sequence[Json]) -> dict[str, list[str | None]]:
    flat = [dict(_flat(spec, ())) for spec in specs]
    paths = dict.fromkeys(path for each in flat for path in each)
    return {path: [each.get(path) for each in flat] for path in paths}


def _filled(spec: Json) -> Json:
    with suppress(ValidationError):  # A newer nrl may have written it.
        return spec_model_for(spec).model_validate(spec).document()
    return spec


def _flat(value: object, place: tuple[str | int, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flat(item, (*place, str(key)))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flat(item, (*place, index))
    else:
        yield (
            openapi.dotted(place),
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str),
        )
