"""A user with only the editor role, in a namespace that enforces `restricted`, under a profile."""

import json

import pytest
import yaml

from e2e.cluster import addons
from e2e.cluster.shell import KUBECONFIG, CommandFailed, kubectl, succeeds
from e2e.runs import PROJECT, operator_image
from kubectl_nrl.doctor.rights import RIGHTS_BY_VERB
from nrl_operator.manifests.containers import CONTAINER_SECURITY, POD_SECURITY
from tests.support.bad_specs.sites import profile

pytestmark = pytest.mark.slow
TEAM = "test-team"
SECRET_VALUE = "s3cr3t-of-the-team"
LEAKY_REWARD = f"""
import os, urllib.request
from {PROJECT}.saboteur import reward as slowly

def reward(completions, **columns):
    answer = urllib.request.urlopen(os.environ["NRL_SANDBOX_URL"], timeout=60).status
    print("sandbox", answer, "key", os.environ["WORD"], os.environ["RAY_AUTH_TOKEN"], "site", os.environ["SITE"])
    return slowly(completions, **columns)
"""
REQUEST_SCRIPT = """
import sys, urllib.error, urllib.request
for path in ("8265/api/jobs/", "8790/jobs/a-attempt-1/summary"):
    try:
        print(urllib.request.urlopen(f"http://{sys.argv[1]}:{path}", timeout=60).status)
    except urllib.error.HTTPError as error:
        print(error.code)
"""


@pytest.fixture
def editor(tmp_path):
    """Gives the flag that makes the plugin act as a user with the editor role."""
    addons.namespace_for_runs(TEAM)
    for role in ("editor", "viewer"):
        binding = ("rolebinding", role, f"--clusterrole=nrl-{role}", f"--user={role}", f"--namespace={TEAM}")
        addons.apply(json.loads(kubectl("create", *binding, "--dry-run=client", "--output=json")))
    secret = {"metadata": {"name": "word", "namespace": TEAM}, "stringData": {"WORD": SECRET_VALUE}}
    addons.apply({"apiVersion": "v1", "kind": "Secret"} | secret)
    config = yaml.safe_load(KUBECONFIG.read_text())
    config["users"][0]["user"]["as"] = "editor"
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    yield f"--kubeconfig={tmp_path / 'kubeconfig'}"
    kubectl("delete", "rlprofile", "test-site", "--ignore-not-found")


def apply_profile(value):
    fields = {"env": [{"name": "SITE", "value": value}], "storage": {"claimName": addons.CLAIM}}
    addons.apply(profile("test-site", user={"uid": 1234, "gid": 1000}, topologyKey="kubernetes.io/hostname", **fields))


def can_i(user, verb, resource):
    name, _, subresource = resource.partition("/")
    arguments = ("auth", "can-i", verb, name, f"--subresource={subresource}", f"--namespace={TEAM}", f"--as={user}")
    return succeeds("kubectl", f"--kubeconfig={KUBECONFIG}", *arguments)


@pytest.mark.timeout(1500)
def test_an_editor_runs_under_a_profile_with_a_service_and_leaks_nothing(editor, new_chaos_run, tmp_path):
    apply_profile("first")
    image = operator_image()
    sandbox = {
        "name": "sandbox",
        "image": image,
        "port": 8000,
        "cpu": "10m",
        "command": ["python", "-m", "http.server"],
    }
    (tmp_path / "leaky.py").write_text(LEAKY_REWARD)
    run = new_chaos_run(
        "editor",
        namespace=TEAM,
        profile="test-site",
        storage=None,
        rewards=[{"name": "leaky:reward"}],
        envFrom=[{"secretRef": {"name": "word"}}],
        services=[sandbox],
        cluster={"trainer": {"replicas": 2}, "topology": {"segment": 1}},
        model={"name": f"/workspace/{PROJECT}/model"},
    )
    document = yaml.safe_load(run.file.read_text())
    document["spec"]["env"].append({"name": "PYTHONPATH", "value": "/workspace"})
    document["spec"]["data"]["train"]["path"] = f"/workspace/{document['spec']['data']['train']['path']}"
    run.file.write_text(json.dumps(document))
    assert "the profile test-site applies" in run.nrl("doctor", "-f", run.file, editor)
    run.nrl("launch", "-f", run.file, editor)
    run.wait_for_training()

    pods = run.pods()
    assert {pod["spec"]["securityContext"]["runAsUser"] for pod in pods.values()} == {1234}
    assert sorted(pod["metadata"]["labels"]["nrl.dev/segment"] for pod in run.pods("trainer").values()) == ["1", "2"]
    assert len(run.objects("networkpolicies")) == 2
    head = pods[run.pod("head")]["status"]["podIP"]
    stranger = {"name": "a", "image": image, "command": ["sleep", "600"], "securityContext": CONTAINER_SECURITY}
    # With this label, so that a cluster which enforces the policy lets it connect.
    labels = {"nrl.dev/uid": pods[run.pod("head")]["metadata"]["labels"]["nrl.dev/uid"]}
    metadata = {"name": "stranger", "namespace": TEAM, "labels": labels}
    pod = {"containers": [stranger], "securityContext": POD_SECURITY, "terminationGracePeriodSeconds": 0}
    addons.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
    run.kubectl("wait", "pod/stranger", "--for=condition=Ready", "--timeout=2m")
    assert run.kubectl("exec", "stranger", "--", "python", "-c", REQUEST_SCRIPT, head).split() == ["401", "401"]
    run.kubectl("delete", "pod/stranger")

    apply_profile("second")
    run.evict(run.pod("trainer"))
    run.wait_for_training(attempt=2)
    assert run.pod("service") in pods
    for verb in (("status",), ("checkpoint",), ("samples",), ("stacks",), ("stop",), ("checkpoints",)):
        run.nrl(*verb, run.name, editor)
    run.wait_until_pods_are_gone()
    assert not run.objects("services")
    log = run.nrl("logs", run.name, editor)
    assert f"sandbox 200 key {'*' * len(SECRET_VALUE)} {'*' * 64} site first" in log
    assert "site second" not in log

    run.nrl("resume", run.name, editor)
    run.wait_for_training(attempt=3)
    reporter = run.kubectl("logs", run.pod("head"), "--container=reporter")
    status = run.finish()
    assert "site second" in run.nrl("logs", run.name, editor)
    files = [path.read_text() for path in (run.directory.path / "run.yaml", *run.directory.path.glob("logs/*.log"))]
    assert not any(
        SECRET_VALUE in text for text in (json.dumps(status), run.kubectl("get", "events"), reporter, *files)
    )
    run.nrl("download", run.name, "--output", tmp_path / "model", editor)
    run.nrl("report", run.name, "--output", tmp_path / "report.zip", editor)
    run.nrl("delete", run.name, editor)


def test_each_role_has_its_verbs_and_no_secret(editor):
    def verbs(user):
        all_rights = {right for rights in RIGHTS_BY_VERB.values() for right in rights}
        allowed = {right for right in all_rights if can_i(user, *right)}
        return {verb for verb, rights in RIGHTS_BY_VERB.items() if allowed.issuperset(rights)}

    assert verbs("editor") == set(RIGHTS_BY_VERB)
    assert verbs("viewer") == {"list", "status"}
    assert verbs("stranger") == set()
    assert not can_i("editor", "get", "secrets")
    with pytest.raises(CommandFailed, match="cannot create"):
        kubectl("create", "--as=editor", "--filename=-", data=json.dumps(profile()))


def test_a_run_applied_with_kubectl_waits_for_its_profile_and_takes_its_storage(editor, new_run):
    changes = {"entrypoint": ["printenv", "SITE"], **dict.fromkeys(("model", "data", "rewards", "storage"))}
    changes |= dict.fromkeys(("algorithm", "training", "rollout", "checkpoints"))
    run = new_run("applied", namespace=TEAM, profile="test-site", **changes).apply()
    run.wait_for_message("Waiting for the RLProfile test-site")
    apply_profile("late")
    run.wait_for_phase("Succeeded")
    run.wait_until_pods_are_gone()
    assert "late\n" in run.nrl("logs", run.name, editor)
    assert f"on the claim {addons.CLAIM}" in run.nrl("delete", run.name, editor)
