"""`render`, `doctor` and `launch` under a profile, against a stand-in for kubectl."""

import json

import pytest
import yaml

from tests.support.bad_specs.sites import BAD_PROFILES, SANDBOX, profile
from tests.support.common import PROFILES, manifest, write_manifest
from tests.support.plugin.doctor_world import apis, assert_lines, named

RESOURCE = "rlprofiles.nrl.dev"
KUEUE = {"/apis": apis("nrl.dev/v1alpha1", "ray.io/v1", "kueue.x-k8s.io/v1beta2")}


@pytest.fixture
def run_file(tmp_path):
    return write_manifest(tmp_path / "plain.yaml", manifest(storage=None, cluster={"trainer": {"gpus": 4}}))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("h100-infiniband", "shared_device_a: 1"),
        ("aws-efa", "vpc.amazonaws.com/efa: 16"),
        ("gb200", "kind: ComputeDomain"),
        ("gke", "gs://example-research/nrl/namespaces/default/runs/"),
        ("eks", "s3://example-research/nrl/namespaces/default/runs/"),
        ("aks", "azure.workload.identity/use"),
        ("openshift", "value: /tmp"),
    ],
)
def test_render_under_each_example(nrl, run_file, name, words):
    code, out, err = nrl("render", "-f", run_file, "--profile", PROFILES[name])
    assert code == 0
    assert err == ""
    assert words in out


@pytest.mark.parametrize(("spec", "field", "words"), BAD_PROFILES)
def test_a_bad_profile_is_refused_by_file_and_field(nrl, run_file, tmp_path, spec, field, words):
    code, out, err = nrl("render", "-f", run_file, "--profile", write_manifest(tmp_path / "p.yaml", profile(**spec)))
    assert (code, out) == (1, "")
    assert all(part in err for part in ("p.yaml:", field, words))


def test_render_says_when_it_lacks_the_profile_and_shows_services(nrl, tmp_path):
    file = write_manifest(tmp_path / "run.yaml", manifest(profile="h100", services=[SANDBOX]))
    _, out, err = nrl("render", "-f", file)
    assert "give its file with --profile" in err
    kinds = [document["kind"] for document in yaml.safe_load_all(out)]
    assert kinds == ["Secret", "NetworkPolicy", "NetworkPolicy", "RayCluster", "Service", "Pod", "Pod"]
    assert "kind: must be RLProfile; got RLRun" in nrl("render", "-f", file, "--profile", file)[2]


@pytest.mark.integration
def test_doctor_checks_what_the_profile_brings(doctor, world):
    site = {"storage": {"claimName": "gone"}, "caBundle": {"configMap": "settings"}, "podSecurity": "privileged"}
    strict = named("research", metadata={"labels": {"pod-security.kubernetes.io/enforce": "restricted"}})
    queues = {"localqueues.kueue.x-k8s.io": [named("team-a")], "namespaces": [strict]}
    world.change(objects={RESOURCE: [profile("default", queue="team-b", **site)]} | queues, raw=KUEUE)
    expected = ("needs the Pod Security level privileged", "gone", "has no key ca.crt", "did you mean team-a?")
    assert_lines(doctor(storage=None)["problem"], *expected)


@pytest.mark.integration
def test_doctor_on_a_profile_queue_or_device_that_is_not_there(doctor, world):
    world.change(objects={RESOURCE: [profile("h100")]})
    assert_lines(doctor(profile="h10")["problem"], "no RLProfile h10; did you mean h100?")
    assert_lines(doctor(queue="team")["warning"], "Kueue is not installed")
    hardware = {"trainer": {"gpus": 1, "resourceClaims": ["nic"]}, "computeDomain": True, "topology": {"key": "rack"}}
    assert_lines(
        doctor(cluster=hardware)["problem"], "no ComputeDomain", "no ResourceClaimTemplate nic", "the label rack"
    )
    world.change(denied=[f"get {RESOURCE}"])
    assert_lines(doctor(profile="h100")["cannot tell"], "you may not read it")


def test_launch_takes_the_storage_of_the_profile(nrl, world, run_file):
    assert "spec.storage.claimName" in nrl("launch", "-f", run_file)[2]
    world.change(objects={RESOURCE: [profile("default", storage={"claimName": "shared"}, queue="team")]})
    spec = json.loads(nrl("launch", "-f", run_file, "-o", "json")[1])["spec"]
    assert spec["storage"] == {"claimName": "shared"}
    assert spec.get("queue") is None
    assert "there is no RLProfile other" in nrl("launch", "-f", run_file, "--set", "profile=other")[2]


def test_a_local_run_needs_the_address_of_each_service(nrl, tmp_path):
    file = write_manifest(tmp_path / "run.yaml", manifest(services=[SANDBOX]))
    assert "set NRL_SANDBOX_URL" in nrl("launch", "-f", file, "--local", "--output", tmp_path / "out")[2]


@pytest.mark.parametrize(("flags", "namespace"), [([], "research"), (["-n", "other"], "other")])
def test_launch_takes_the_namespaces_prefix_of_an_object_store(nrl, world, run_file, flags, namespace):
    world.change(objects={RESOURCE: [profile("default", storage={"uri": "s3://bucket/nrl"})]})
    spec = json.loads(nrl("launch", "-f", run_file, *flags, "-o", "json")[1])["spec"]
    assert spec["storage"] == {"uri": f"s3://bucket/nrl/namespaces/{namespace}"}


def test_the_sample_policy_covers_the_run_directories_of_one_namespace(nrl, run_file):
    statements = json.loads(PROFILES["eks"].with_name("s3-policy.json").read_text())["Statement"]
    (resource,) = (statement["Resource"] for statement in statements if "s3:PutObject" in statement["Action"])
    allowed = resource.removeprefix("arn:aws:s3:::").replace("${aws:PrincipalTag/kubernetes-namespace}", "team")
    for namespace, covered in (("team", True), ("team-b", False)):
        rendered = nrl("render", "-f", run_file, "--profile", PROFILES["eks"], "-n", namespace)[1]
        assert (f"s3://{allowed.removesuffix('*')}runs/" in rendered) == covered


@pytest.mark.integration
def test_doctor_names_the_field_for_openshift(doctor, world):
    refusal = (
        "unable to validate against any security context constraint: .containers[0].runAsUser: Invalid value: 1000"
    )
    world.change(refusals={"Pod": f'Error from server (Forbidden): pods "a" is forbidden: {refusal}'})
    problems = [line for line in doctor(image="a")["problem"] if line.startswith("pods")]
    assert_lines(problems, "set assignedUser: true", "set assignedUser: true")
