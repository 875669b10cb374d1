"""Turns the fields' `Changes` markers into the CEL rules by which the API server guards an existing run."""

from collections.abc import Iterator

from nrl_api.schema.base import CelRule, Document, Json
from nrl_api.schema.markers import Changes, DeclaredField, fields_marked, paths_marked, section_model


def transition_rules(spec_model: type[Document]) -> Iterator[CelRule]:
    """Yields the rules that compare an edited spec with the stored one. They have no offline counterpart."""
    for path in paths_marked(spec_model, Changes.NEVER):
        yield CelRule(_unchanged(path), "cannot change; launch a new run", path)
    for path in paths_marked(spec_model, Changes.WHILE_STOPPED):
        yield CelRule(f"{_unchanged(path)} || oldSelf.suspend", "can change only while the run is stopped", path)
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
        f"oldSelf.suspend || has(self.{path}) == has(oldSelf.{path})",
        "can be added or removed only while the run is stopped",
        path,
    )
    yield CelRule(
        f"oldSelf.suspend || !has(self.{path}) || !has(oldSelf.{path}) || ({pods_unchanged})",
        "all but replicas can change only while the run is stopped",
        path,
    )


def _unchanged(path: str) -> str:
    return f"(has(self.{path}) ? has(oldSelf.{path}) && self.{path} == oldSelf.{path} : !has(oldSelf.{path}))"
