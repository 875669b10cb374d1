import json

import pytest

from nrl_api.spec import pod_sizes
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from tests.support.common import manifest, spec, write_manifest


def env(count, size, character="x"):
    return [{"name": f"V{index}", "value": character * size} for index in range(count)]


LONG_TEMPLATE = {"metadata": {"annotations": {"note": "x" * 100_000}}}


@pytest.mark.parametrize(
    ("changes", "role"),
    [
        ({"env": env(6, 32_000), "cluster": {"trainer": {"replicas": 1024}}}, "trainer"),
        ({"env": env(1, 10_000, "$"), "cluster": {"rollout": {"replicas": 1024}}}, "rollout"),
        ({"cluster": {"rewards": {"replicas": 512, "podTemplate": LONG_TEMPLATE}}}, "rewards"),
    ],
)
@pytest.mark.parametrize("verb", ["validate", "launch"])
def test_pods_that_are_too_large_together_are_refused_by_name(nrl, tmp_path, verb, changes, role):
    file = write_manifest(tmp_path / "run.yaml", manifest(training={"batchSize": 1024}, **changes))
    code, _, err = nrl(verb, "-f", file)
    assert code == 1
    assert err.startswith(f"error: spec.cluster.{role}.replicas: ")
    assert f"they may have {pod_sizes.MAX_BYTES}" in err


def test_a_large_run_with_many_variables_is_within_the_limit():
    cluster = {"trainer": {"replicas": 1024}, "rollout": {"replicas": 1024}}
    assert spec(env=env(64, 60), cluster=cluster, training={"batchSize": 1024}).cluster_errors() == []


def test_the_limit_counts_what_the_spec_adds_to_the_real_pods():
    def template_bytes(run):
        (group,) = objects.ray_cluster(Owner("a", "b", "c"), run, Site(), 1, "token")["spec"]["workerGroupSpecs"]
        return len(json.dumps(group["template"]))

    def with_replicas(replicas):
        return spec(env=env(4, 20_000), cluster={"trainer": {"replicas": replicas}}, training={"batchSize": 1024})

    # KubeRay's init container repeats the variables.
    max_replicas = pod_sizes.MAX_BYTES // (2 * (template_bytes(with_replicas(1)) - template_bytes(spec())))
    assert with_replicas(max_replicas - 2).cluster_errors() == []
    assert with_replicas(max_replicas + 1).cluster_errors() != []
