"""Every field declares when it may change and which runs read it, and the rules follow from that."""

from typing import Annotated

import pytest

from nrl_api.schema.markers import Changes, Needs, ReadBy, all_fields, paths_marked
from nrl_api.spec import entrypoint, mutability
from nrl_api.spec.cluster import Cluster
from nrl_api.spec.root import LIVE_FIELDS, Spec


def undeclared(model):
    """The fields that lack a marker that they need, or have two of one kind."""
    per_field_sections = paths_marked(model, Changes.PER_FIELD)
    faults = []
    for field in all_fields(model):
        section = field.path.rpartition(".")[0]
        needed = [Changes] if section in per_field_sections else []
        if not section:
            needed = [Changes, ReadBy]
        for kind in needed:
            if sum(isinstance(marker, kind) for marker in field.info.metadata) != 1:
                faults.append(f"{field.path} needs one {kind.__name__}")
    return faults


def test_every_top_level_field_is_declared():
    assert undeclared(Spec) == []


def test_a_new_field_without_a_declaration_is_caught():
    class LargerCluster(Cluster):
        spare: int = 0

    class Newer(Spec):
        cluster: Annotated[LargerCluster, Changes.PER_FIELD, ReadBy.ANY_RUN]
        bare: int = 0
        half_declared: Annotated[int, Changes.LIVE] = 0

    assert undeclared(Newer) == [
        "cluster.spare needs one Changes",
        "bare needs one Changes",
        "bare needs one ReadBy",
        "halfDeclared needs one ReadBy",
    ]


def test_a_declaration_alone_gives_a_new_field_its_rules():
    class Newer(Spec):
        teacher: Annotated[str | None, Changes.WHILE_STOPPED, ReadBy.TRAINER] = None

    (transition,) = (rule for rule in mutability.transition_rules(Newer) if rule.field == "spec.teacher")
    assert transition.message.startswith("can change only while the run is stopped or has ended")
    (trainer_only,) = (rule for rule in entrypoint.validation_rules(Newer) if rule.field == "teacher")
    assert trainer_only.when.holds({"entrypoint": ["python"], "teacher": "org/model"})
    assert not trainer_only.when.holds({"teacher": "org/model"})


def test_a_live_run_takes_up_only_these_changes():
    top_level = ("suspend", "retries", "ttl_seconds_after_finished", "keep_cluster_seconds", "sweep")
    expected = dict.fromkeys(top_level, True) | {"cluster": {"rollout": {"replicas": True}}}
    assert expected == LIVE_FIELDS


@pytest.mark.parametrize("path", ["storage", "deadlines.runSeconds", "cluster.head.cpu", "cluster.rollout.gpuType"])
def test_nested_and_inherited_markers_are_found(path):
    assert path in paths_marked(Spec, Needs.CLUSTER)
