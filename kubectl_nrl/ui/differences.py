"""How specs differ in what they mean: a default that one of them spells out is no difference."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pydantic import ValidationError

from nrl_api import schema
from nrl_api.base import Json
from nrl_api.secret_names import recordable
from nrl_api.spec import kind_of


def between(specs: Sequence[Json]) -> dict[str, list[str | None]]:
    """Each one's value by the field's path, or None where it has no such field."""
    flat = [dict(_flat(recordable(_filled(spec) | {"suspend": False}), ())) for spec in specs]
    paths = dict.fromkeys(path for each in flat for path in each)
    values = {path: [each.get(path) for each in flat] for path in paths}
    return {path: some for path, some in values.items() if len(set(some)) > 1}


def _filled(spec: Json) -> Json:
    with suppress(ValidationError):  # A newer nrl may have written it.
        return kind_of(spec).model_validate(spec).document()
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
            schema.dotted(place),
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str),
        )
