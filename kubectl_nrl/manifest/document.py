"""A manifest before validation, as a tree in which each value knows where it was written.

That origin survives `extends` and `--set`, so an error can name the file and the line, or the flag, at fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.schema.base import Json

FieldPath = tuple[str | int, ...]  # Keys and list indexes from the root, such as ("spec", "rewards", 0, "name").

# Setting one of these fields drops the fields that go with its alternative.
_ALTERNATIVES: dict[FieldPath, tuple[str, ...]] = {
    ("spec", "storage", "claimName"): ("uri", "secretName"),
    ("spec", "storage", "uri"): ("claimName",),
    ("spec", "code", "git"): ("path",),
    ("spec", "code", "path"): ("git",),
}


@dataclass(frozen=True)
class ValueOrigin:
    """Where a value of a manifest was written."""

    where: str  # A file and its line, or a flag.
    folder: Path | None = None  # The file's folder.
    is_bare_key: bool = False  # Whether nothing follows the key on its line.


@dataclass(frozen=True)
class ManifestNode:
    """A value of a manifest, with its origin. It is immutable."""

    value: Any  # A mapping of nodes, a list of nodes, or a scalar.
    origin: ValueOrigin

    @classmethod
    def of(cls, value: object, origin_of: Callable[[FieldPath], ValueOrigin], path: FieldPath = ()) -> "ManifestNode":
        """Builds the tree of a plain value."""
        if isinstance(value, dict):
            value = {key: cls.of(item, origin_of, (*path, key)) for key, item in value.items()}
        elif isinstance(value, list):
            value = [cls.of(item, origin_of, (*path, index)) for index, item in enumerate(value)]
        return cls(value, origin_of(path))

    def plain(self) -> Any:
        """Returns the value as plain dicts, lists and scalars."""
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        return self.value

    def at(self, *path: str | int) -> "ManifestNode":
        """Returns the node at `path`. One that is not written is a null, with the origin of its nearest parent."""
        if not path:
            return self
        children = dict(enumerate(self.value)) if isinstance(self.value, list) else self.value
        child = children.get(path[0]) if isinstance(children, dict) else None
        return child.at(*path[1:]) if child else ManifestNode(None, self.origin)

    def error_prefix(self, path: Sequence[str | int]) -> str:
        """Returns the start of an error message about the field at `path`, such as `run.yaml:12: `."""
        return f"{self.at(*path).origin.where}: "

    def put(self, path: FieldPath, new: "ManifestNode", depth: int = 0) -> "ManifestNode":
        """Returns a copy with `new` at `path`, making lists and mappings on the way. This node is at `path[:depth]`."""
        if depth == len(path):
            return new
        key = path[depth]
        subject = f"{new.origin.where} {openapi.dotted(path)}: {openapi.dotted(path[:depth])}"
        container_type: Any = list if isinstance(key, int) else dict
        parent = ManifestNode(container_type(), new.origin) if self.value is None else self
        if not isinstance(parent.value, container_type):
            raise UserError(one_line(f"{subject} is not a {'list' if container_type is list else 'mapping'}"))
        children: Any = parent.value
        if isinstance(key, int) and key > len(children):
            raise UserError(one_line(f"{subject} has {len(children)} items, so the highest index is {len(children)}"))
        child = parent.at(key).put(path, new, depth + 1)
        if isinstance(key, int):
            return replace(parent, value=[*children[:key], child, *children[key + 1 :]])
        return replace(parent, value=overlay(children, {key: child}, path[:depth]))


def schema_at(path: FieldPath) -> Json:
    """Returns the OpenAPI schema of an RLRun's field."""
    return reduce(openapi.child, path, openapi.schema_of(RLRun))


def overlay(old: dict[str, ManifestNode], new: dict[str, ManifestNode], path: FieldPath) -> dict[str, ManifestNode]:
    """Returns the mapping at `path` once the `new` fields have replaced the `old`."""
    null_keys = {key for key, node in new.items() if node.value is None}
    dropped: set[str] = set()
    for key in new.keys() - null_keys:
        dropped.update(_ALTERNATIVES.get((*path, key), ()))
    dropped -= new.keys()
    # A model reads a null as unset, so there it stays, for an error to point at. Elsewhere it would be a value.
    is_model = "properties" in schema_at(path)
    if not is_model:
        dropped |= {key for key in null_keys if key in old and old[key].value is not None}
    return {key: node for key, node in (old | new).items() if key not in dropped}
