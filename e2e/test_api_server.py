"""The CRD on a real API server, and the operator's rights."""

import json

import pytest
import yaml

from e2e.cluster.shell import KUBECONFIG, CommandFailed, kubectl, run, succeeds
from nrl_api.rlrun import RLRun
from tests.support.bad_specs import BAD_NAMES, BAD_SPECS
from tests.support.bad_specs.sites import BAD_PROFILES, SANDBOX, profile
from tests.support.common import EXAMPLES, PLUGIN, PROFILES, manifest, write_manifest


def dry_run(document):
    return json.loads(kubectl("create", "--dry-run=server", "--output=json", "--filename=-", data=json.dumps(document)))


@pytest.mark.parametrize(("changes", "field"), [case[:2] for case in BAD_SPECS])
def test_it_refuses_what_validate_refuses(changes, field):
    with pytest.raises(CommandFailed) as refusal:
        dry_run(manifest(**changes))
    assert field in str(refusal.value)


@pytest.mark.parametrize("name", BAD_NAMES)
def test_it_refuses_a_name_that_kuberay_would(name):
    with pytest.raises(CommandFailed, match=r"metadata\.name"):
        dry_run(manifest(name))


def test_its_defaults_are_the_models():
    stored = dry_run(manifest())["spec"]
    expected = RLRun.model_validate(manifest()).spec.document()
    assert expected["training"].pop("steps") == 100  # It would clash with epochs.
    assert expected["training"].pop("learningRate") == 1e-6  # It depends on model.lora.
    assert stored == expected | {"algorithm": {"name": "grpo"}}  # The rest depends on the preset.


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_it_takes_each_example_and_what_that_renders_to(example):
    kubectl("create", "--dry-run=server", "--filename=-", data=example.read_text().replace("{name: ", "{name: a", 1))
    rendered = run(PLUGIN, "render", "-f", example, "--name=rendered")
    assert kubectl("create", "--dry-run=server", "--filename=-", data=rendered).count("created") == len(
        list(yaml.safe_load_all(rendered))
    )


@pytest.mark.parametrize(("spec", "field"), [case[:2] for case in BAD_PROFILES])
def test_it_refuses_the_profiles_that_render_refuses(spec, field):
    with pytest.raises(CommandFailed) as refusal:
        dry_run(profile(**spec))
    assert field in str(refusal.value)


@pytest.mark.parametrize("site", PROFILES.values(), ids=PROFILES)
def test_it_takes_each_profile_and_the_pods_under_it_at_the_level_that_it_states(site, tmp_path):
    assert dry_run(yaml.safe_load(site.read_text()))["spec"]["podSecurity"] == "restricted"
    workers = {"replicas": 4, "gpus": 4, "resourceClaims": ["nic"]}
    changes = {"cluster": {"trainer": workers, "topology": {"key": "rack", "segment": 2}}, "services": [SANDBOX]}
    file = write_manifest(tmp_path / "run.yaml", manifest(**changes))
    objects = list(yaml.safe_load_all(run(PLUGIN, "render", "-f", file, "--profile", site)))
    (cluster,) = (document["spec"] for document in objects if document["kind"] == "RayCluster")
    for document in objects:
        if document["kind"] not in ("ComputeDomain", "Pod"):
            dry_run(document)
    pods = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    for pod in [*pods, *(document for document in objects if document["kind"] == "Pod")]:
        pod["spec"].pop("serviceAccountName", None)  # It would have to exist.
        dry_run({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": pod["spec"]})


def test_what_may_change(new_run):
    def patch(**spec):
        return stopped.kubectl("patch", "rlrun", stopped.name, "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    template = {"spec": {"nodeSelector": {"no": "node"}}}
    stopped = new_run("changes", suspend=True, cluster={"head": {"podTemplate": template}, "trainer": {"cpu": 999}})
    stopped.apply().wait_for_phase("Suspended")
    owners = json.loads(
        stopped.kubectl(
            "get", "rlrun", stopped.name, "--show-managed-fields", "--output=jsonpath={.metadata.managedFields}"
        )
    )
    assert sorted(("f:spec" in owner["fieldsV1"], "f:status" in owner["fieldsV1"]) for owner in owners) == [
        (False, True),
        (True, False),
    ]
    patch(training={"steps": 50}, algorithm={"groupSize": 2})
    inputs = ({"model": {"name": "other"}}, {"data": {"systemPrompt": "a"}}, {"resumeFrom": {"path": "a"}})
    for fixed in (*inputs, {"storage": None}):
        with pytest.raises(CommandFailed, match=rf"spec\.{next(iter(fixed))}.*cannot change"):
            patch(**fixed)
    patch(suspend=False)
    stopped.wait_for_phase("Pending")  # While its status says Suspended, it may still be changed.
    other_template = {"cluster": {"head": {"podTemplate": {"spec": {"priorityClassName": "a"}}}}}
    patch(retries={"application": 9}, ttlSecondsAfterFinished=600)
    with pytest.raises(CommandFailed, match="can be added or removed only while the run is stopped"):
        stopped.kubectl("scale", "rlrun", stopped.name, "--replicas=2")
    for live in (
        {"training": {"steps": 60}},
        {"env": [{"name": "A"}]},
        {"deadlines": {"runSeconds": 9}},
        other_template,
        {"queue": "a"},
        {"services": [SANDBOX]},
    ):
        with pytest.raises(CommandFailed, match="only while the run is stopped"):
            patch(**live)
    patch(suspend=True)
    assert stopped.wait_for_phase("Suspended")["observedGeneration"] >= 2


@pytest.mark.parametrize(
    ("verb", "resource", "allowed"),
    [
        ("create", "secrets", True),
        ("get", "secrets", False),
        ("list", "secrets", False),
        ("create", "pods", True),
        ("patch", "pods", False),
        ("update", "rlruns.nrl.dev", False),
        ("update", "rlprofiles.nrl.dev", False),
        ("patch", "networkpolicies", False),
    ],
)
def test_the_operators_rights(verb, resource, allowed):
    account = "--as=system:serviceaccount:nrl-system:nrl-operator"
    assert succeeds("kubectl", f"--kubeconfig={KUBECONFIG}", "auth", "can-i", verb, resource, account) == allowed
