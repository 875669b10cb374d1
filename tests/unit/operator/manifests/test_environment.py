"""What the processes in a run's pods find in their environment."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec
from tests.support.operator.site_pods import all_pods, containers, ray_groups, site_with, variables

VISIBLE = "NVIDIA_VISIBLE_DEVICES"
SIDECARS = {"initContainers": [{"name": "fetch", "image": "a"}], "containers": [{"name": "proxy", "image": "a"}]}
TEXTS = st.lists(st.sampled_from(["$", "$$", "(", ")", "$(PLAIN)", "$HOME", "é "]), min_size=1).map("".join)


def expanded(text):
    """Stands in for the kubelet, whose rules are in Kubernetes' third_party/forked/golang/expansion."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: {"$$": "$", "$(PLAIN)": "plain"}.get(match[0], match[0]), text)


@pytest.mark.integration
@given(TEXTS)
def test_values_and_commands_arrive_as_written(text):
    env = [{"name": "PLAIN", "value": "plain"}, *({"name": name, "value": text} for name in ("https_proxy", "A_TOKEN"))]
    site = site_with({"env": [{"name": "AWS_REGION", "value": text}]})
    pods = all_pods(site, env=env, services=[SANDBOX | {"env": env, "command": [text]}])
    for role, pod in pods.items():
        for container in containers(pod).values():
            values = variables(container)
            assert expanded(values["https_proxy"]) == text
            assert role == "service" or expanded(values["AWS_REGION"]) == text
    masked = [value for name, value in variables(containers(pods["head"])["reporter"]).items() if "MASK" in name]
    assert text in [expanded(value) for value in masked if isinstance(value, str)]
    assert expanded(*containers(pods["service"])["service"]["command"]) == text


def test_only_the_container_that_requests_gpus_sees_any():
    pods = all_pods(site_with(podTemplate={"spec": SIDECARS}))
    seeing = [
        (role, name)
        for role, pod in pods.items()
        for name, container in containers(pod).items()
        if variables(container).get(VISIBLE) != "void"
    ]
    assert seeing == [("trainer", "ray")]


def with_resources(**resources):
    return {"podTemplate": {"spec": {"containers": [{"name": "ray", "resources": resources}]}}}


@pytest.mark.parametrize(
    ("trainer", "visible", "offered"),
    [
        ({}, "void", "0"),
        ({"gpus": 1}, None, None),
        ({"resourceClaims": ["gpu"]}, "void", None),
        (with_resources(limits={"nvidia.com/mig-1g.10gb": 1}), None, None),
        (with_resources(limits={"nvidia.com/gpu": 0}), "void", "0"),
    ],
)
def test_a_pod_without_gpus_offers_none_to_ray(trainer, visible, offered):
    groups = ray_groups(site_with(), spec(cluster={"trainer": trainer, "rewards": {}}))
    assert variables(containers(groups["trainer"]["template"])["ray"]).get(VISIBLE) == visible
    assert groups["trainer"]["rayStartParams"].get("num-gpus") == offered
    assert groups["rewards"]["rayStartParams"]["num-gpus"] == "0"


def test_the_last_words_of_every_container_reach_its_status():
    pod = all_pods(site_with(podTemplate={"spec": SIDECARS}))["trainer"]
    policies = {name: container["terminationMessagePolicy"] for name, container in containers(pod).items()}
    assert policies == dict.fromkeys(("ray", "proxy", "fetch"), "FallbackToLogsOnError")


@pytest.mark.parametrize(
    "secret",
    [
        {"envFrom": [{"secretRef": {"name": "keys"}}]},
        {"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "a"}}}]},
        {"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]},
    ],
)
def test_the_last_words_of_a_container_with_secrets_stay_in_its_log(secret):
    template = {
        "initContainers": [{"name": "fetch", "image": "fetch"} | secret],
        "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}],
    }
    pod = all_pods(site_with(podTemplate={"spec": template}))["trainer"]
    assert "terminationMessagePolicy" not in containers(pod)["fetch"]


def test_every_pod_stays_out_of_a_mesh_unless_a_template_lets_it_in():
    for pod in all_pods().values():
        assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
        assert pod["metadata"]["labels"]["istio.io/dataplane-mode"] == "none"
        assert pod["metadata"]["annotations"]["linkerd.io/inject"] == "disabled"
    site = site_with({"podTemplate": {"metadata": {"labels": {"sidecar.istio.io/inject": "true"}}}})
    assert all_pods(site)["head"]["metadata"]["labels"]["sidecar.istio.io/inject"] == "true"
