"""The services that the operator derives from a run's environments."""

from nrl_api.spec.environment_servers import KEY_VARIABLE
from nrl_operator.manifests import objects, services
from nrl_operator.manifests.inputs import Owner, Site
from tests.support.common import spec

OWNER = Owner("ns", "run", "uid-12345678")
SITE = Site(cpuImage="example.com/trainer:1")
GYM = {"kind": "reasoning-gym", "name": "chain_sum"}
TASKS = {"path": "builtin:environment", "rows": 3}


def pods_of(run_spec):
    return [services.pod(OWNER, run_spec, SITE, name, "cluster") for name in services.pod_names(OWNER, run_spec)]


def test_a_pod_has_the_trainers_image_but_none_of_the_runs_volumes_variables_or_network():
    run_spec = spec(environment=GYM | {"packages": ["emoji"]}, env=[{"name": "HF_TOKEN", "value": "secret"}])
    (pod,) = pods_of(run_spec)
    (container,) = pod["spec"]["containers"]
    assert container["image"] == "example.com/trainer:1"
    assert {variable["name"] for variable in container["env"]} == {KEY_VARIABLE, "NVIDIA_VISIBLE_DEVICES"}
    assert "volumes" not in pod["spec"]
    assert pod["metadata"]["labels"]["nrl.dev/egress"] == "denied"
    policies = objects.cluster_prerequisites(OWNER, run_spec, SITE, "token")[1:]
    assert ["Egress"] in [policy["spec"]["policyTypes"] for policy in policies]
    assert services.variables(OWNER, run_spec) == [
        {"name": KEY_VARIABLE, "value": pod["metadata"]["labels"]["nrl.dev/uid"]},
        {"name": "NRL_ENV_1_URL", "value": "http://run-env-1-uid-1234:8000"},
    ]


def test_an_image_may_start_its_own_server():
    environment = {"kind": "openenv", "image": "example.com/game:1", "port": 7860, "replicas": 2, "memory": "3Gi"}
    first, _ = pods_of(spec(environment=environment | {"nodeSelector": {"pool": "cpu"}}))
    (container,) = first["spec"]["containers"]
    assert "command" not in container
    assert container["image"] == "example.com/game:1"
    assert container["ports"] == [{"containerPort": 7860}]
    assert container["resources"]["limits"] == {"memory": "3Gi"}
    assert first["spec"]["nodeSelector"] == {"pool": "cpu"}


def test_equal_environments_share_a_service_and_none_takes_the_name_of_the_users():
    eval_sets = [
        TASKS | {"name": "same", "environment": GYM | {"maxTurns": 1}},
        TASKS | {"name": "other", "environment": GYM | {"args": {"max_terms": 9}}},
    ]
    own_service = {"name": "env-1", "image": "example.com/search:1", "port": 80}
    run_spec = spec(environment=GYM, data={"train": TASKS, "eval": eval_sets}, services=[own_service])
    assert [service.name for service in services.services_of(run_spec)] == ["env-1", "env-2", "env-3"]
