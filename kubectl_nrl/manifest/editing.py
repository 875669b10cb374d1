"""Changes the spec of a run that exists, as the cluster or a run directory holds it."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from kubectl_nrl.manifest.document import FieldPath, ManifestNode, ValueOrigin
from kubectl_nrl.manifest.overrides import Override
from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.redaction.secret_names import HIDDEN
from nrl_api.rlrun import RLRun, model_for
from nrl_api.schema.base import Json
from nrl_api.schema.validation import validate


def edited(spec: Json, overrides: Sequence[Override]) -> Json:
    """Returns a copy of the spec with each override's value. It need not be valid."""
    root = ManifestNode.of({"spec": spec}, lambda _: ValueOrigin("the run"))
    for override in overrides:
        if override.field[0] != "spec" or len(override.field) == 1:
            raise UserError(f"--set {override.label}: this command changes only fields of the spec")
        root = root.put(override.field, ManifestNode.of(override.values[0], lambda _: ValueOrigin("--set")))
    document = root.plain()
    for override in overrides:
        parent = root.at(*override.field[:-1]).value
        is_removed = isinstance(parent, dict) and root.at(*override.field).value is None
        if is_removed:
            value_at(document, override.field[:-1]).pop(override.field[-1], None)
    return dict(document["spec"])


def validated(name: str, spec: Json) -> RLRun:
    """Returns the run of that name and spec, or raises an error for each fault."""
    document = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, "spec": spec}
    return validate(model_for(document), document)


def unrecorded_fields(node: object, path: FieldPath = ()) -> Iterator[FieldPath]:
    """Yields the paths of the values that a run directory's record leaves out, since they may be secrets."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from unrecorded_fields(child, (*path, key))
    elif node == HIDDEN:
        yield path


def value_at(document: Json, path: FieldPath) -> Any:
    node: Any = document
    return reduce(getitem, path, node)
