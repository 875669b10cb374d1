"""A manifest in the making. Each value knows where it was written, however it has been merged or moved since."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.schema.base import Json

FieldPath = tuple[str | int, ...]

# Choosing one of these drops the fields that go with the other choice.
_RIVALS: dict[FieldPath, tuple[str, ...]] = {
    ("spec", "storage", "claimName"): ("uri", "secretName"),
    ("spec", "storage", "uri"): ("claimName",),
    ("spec", "code", "git"): ("path",),
    ("spec", "code", "path"): ("git",),
}


@dataclass(frozen=True)
class ValueOrigin:
    where: str  # A file and its line, or a flag.
    folder: Path | None = None  # Of the file.
    blank: bool = False  # A key with nothing after it on its line.


@dataclass(frozen=True)
class ManifestNode:
    value: Any  # A mapping or a list of drafts, or a scalar.
    origin: ValueOrigin

    @classmethod
    def of(cls, value: object, origin_of: Callable[[FieldPath], ValueOrigin], place: FieldPath = ()) -> "ManifestNode":
        if isinstance(value, dict):
            value = {key: cls.of(item, origin_of, (*place, key)) for key, item in value.items()}
        elif isinstance(value, list):
            value = [cls.of(item, origin_of, (*place, index)) for index, item in enumerate(value)]
        return cls(value, origin_of(place))

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def at(self, *place: str | int) -> "ManifestNode":
        """What is not written is a null, from where its nearest parent is."""
        if not place:
            return self
        items = dict(enumerate(self.value)) if isinstance(self.value, list) else self.value
        found = items.get(place[0]) if isinstance(items, dict) else None
        return found.at(*place[1:]) if found else ManifestNode(None, self.origin)

    def put(self, place: FieldPath, new: "ManifestNode", depth: int = 0) -> "ManifestNode":
        """A copy with `new` in place, making lists and mappings on the way."""
        if depth == len(place):
            return new
        key = place[depth]
        where = f"{new.origin.where} {openapi.dotted(place)}: {openapi.dotted(place[:depth])}"
        kind: Any = list if isinstance(key, int) else dict
        parent = ManifestNode(kind(), new.origin) if self.value is None else self
        if not isinstance(parent.value, kind):
            raise UserError(one_line(f"{where} is not a {'list' if kind is list else 'mapping'}"))
        items: Any = parent.value
        if isinstance(key, int) and key > len(items):
            raise UserError(one_line(f"{where} has {len(items)} items, so the highest index is {len(items)}"))
        item = parent.at(key).put(place, new, depth + 1)
        if isinstance(key, int):
            return replace(parent, value=[*items[:key], item, *items[key + 1 :]])
        return replace(parent, value=overlay(items, {key: item}, place[:depth]))


def schema_at(place: FieldPath) -> Json:
    return reduce(openapi.child, place, openapi.schema_of(RLRun))


def overlay(old: dict[str, ManifestNode], new: dict[str, ManifestNode], place: FieldPath) -> dict[str, ManifestNode]:
    """The mapping at `place`, once the `new` fields have taken the place of the `old`."""
    nulls = {key for key, item in new.items() if item.value is None}
    rivals = {rival for key in new.keys() - nulls for rival in _RIVALS.get((*place, key), ())} - new.keys()
    # A model reads a null as unset, so there it stays, for an error to point at. Elsewhere it would be a value.
    removed = {key for key in nulls if key in old and old[key].value is not None}
    gone = rivals | (set() if "properties" in schema_at(place) else removed)
    return {key: item for key, item in (old | new).items() if key not in gone}
