"""Turns the fields' `Changes` markers into the CEL rules by which the API server guards an existing run."""

from collections.abc import Iterator

from nrl_api.names import INACTIVE_PHASES
from nrl_api.schema.base import CelRule, Document, Json
from nrl_api.schema.markers import Changes, DeclaredField, fields_marked, paths_marked, section_model

_AT_REST = f"(oldSelf.spec.suspend || oldSelf.?status.?phase.orValue('') in {list(INACTIVE_PHASES)})"
_WHILE_AT_REST = "only while the run is stopped or has ended; see kubectl nrl resume --help"


def transition_rules(spec_model: type[Document]) -> Iterator[CelRule]:
    """Yields the rules that compare an edited run with the stored one. They have no offline counterpart.

    They stand at the root of the RLRun, since only its status says that it has ended.
    """
    for path in paths_marked(spec_model, Changes.NEVER):
        yield CelRule(_unchanged(path), "cannot change; launch a new run", f"spec.{path}")
    for path in paths_marked(spec_model, Changes.WHILE_STOPPED):
        yield CelRule(f"{_unchanged(path)} || {_AT_REST}", f"can change {_WHILE_AT_REST}", f"spec.{path}")
    for pod_group in fields_marked(spec_model, Changes.REPLICAS_LIVE):
        yield from _scaling_rules(pod_group)


def live_fields(spec_model: type[Document]) -> Json:
    """Returns the fields that a live run takes up without a restart, in the form of pydantic's `exclude`."""
    paths = [field.names for field in fields_marked(spec_model, Changes.LIVE)]
    paths += [(*field.names, "replicas") for field in fields_marked(spec_model, Changes.REPLICAS_LIVE)]
    tree: Json = {}
    for *sections, name in paths:
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = True
    return tree


def _scaling_rules(pod_group: DeclaredField) -> Iterator[CelRule]:
    """Yields the rules for an optional group of pods, of which a live run may change only the number."""
    path = pod_group.path
    group_model = section_model(pod_group.info)
    assert group_model, f"{path} is not a group of pods"
    fixed_keys = [info.alias for name, info in group_model.model_fields.items() if name != "replicas"]
    pods_unchanged = " && ".join(_unchanged(f"{path}.{key}") for key in fixed_keys)
    yield CelRule(
        f"has(self.spec.{path}) == has(oldSelf.spec.{path}) || {_AT_REST}",
        f"can be added or removed {_WHILE_AT_REST}",
        f"spec.{path}",
    )
    has_pods = f"has(self.spec.{path}) && has(oldSelf.spec.{path})"
    yield CelRule(
        f"!({has_pods}) || ({pods_unchanged}) || {_AT_REST}",
        f"all but replicas can change {_WHILE_AT_REST}",
        f"spec.{path}",
    )
    # The queue may be the profile's, which only the status shows.
    has_queue = "has(oldSelf.spec.queue) || oldSelf.?status.?queue.hasValue()"
    yield CelRule(
        f"!({has_pods}) || !({has_queue}) || self.spec.{path}.replicas == oldSelf.spec.{path}.replicas || {_AT_REST}",
        "a run with a queue was admitted at its size; stop it, scale it, and resume it",
        f"spec.{path}.replicas",
    )


def _unchanged(path: str) -> str:
    new = f"self.spec.{path}"
    old = f"oldSelf.spec.{path}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"
