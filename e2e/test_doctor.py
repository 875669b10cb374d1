"""`doctor` and completion on the real cluster, as an administrator and as a user with `edit` in one namespace."""

import json
import os
import signal

import pytest

from e2e.cluster import addons
from e2e.cluster.shell import KUBECONFIG, kubectl, run, until
from e2e.runs import object_names
from e2e.test_waiting import NEVER_PULL, NO_IMAGE, gpu_nodes  # noqa: F401 - the last is a fixture
from tests.support.common import PLUGIN

NAMESPACE = "test-doctor"
SECRET_VALUE = "not-to-be-shown"


@pytest.fixture(scope="module")
def as_user(tmp_path_factory):
    addons.namespace_for_runs(NAMESPACE)
    for command in (
        ("rolebinding", "ada", "--clusterrole=nrl-editor", "--user=ada"),
        ("secret", "generic", "hugging-face", f"--from-literal=token={SECRET_VALUE}"),
        ("quota", "team", "--hard=requests.nvidia.com/gpu=4"),
    ):
        addons.apply(json.loads(kubectl("create", *command, "-n", NAMESPACE, "--dry-run=client", "--output=json")))
    until("the quota to count", lambda: kubectl("get", "-n", NAMESPACE, "quota/team", "-o=jsonpath={.status.used}"))
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"]["as"] = "ada"
    file = tmp_path_factory.mktemp("user") / "kubeconfig"
    file.write_text(json.dumps(config))
    return f"--kubeconfig={file}"


def doctor(subject, *arguments):
    """Gives the lines of each verdict."""
    process = subject.start_nrl("doctor", *arguments, "-o", "json")
    out, err = process.communicate(timeout=400)
    assert out, err
    lines = {"ok": [], "warning": [], "problem": [], "cannot tell": []}
    for finding in json.loads(out)["findings"]:
        lines[finding["verdict"]].append(f"{finding['check']}: {finding['message']}; {finding.get('fix', '')}")
    assert process.returncode == bool(lines["problem"]), out + err
    assert SECRET_VALUE not in out + err
    assert "nrl-doctor-" not in subject.kubectl("get", "rlruns", "--output=name")
    return lines


def checks(lines):
    return [line.partition(":")[0] for line in lines]


def test_a_good_run_passes_and_nothing_is_left(as_user, new_run):
    good = new_run("good", NAMESPACE)
    before = object_names(NAMESPACE)
    lines = doctor(good, "-f", good.file)
    assert lines["problem"] + lines["cannot tell"] == []
    assert {"crd", "operator", "kuberay", "rights", "manifest", "pods", "fit", "quota"} <= set(checks(lines["ok"]))
    assert "network: the cluster enforces NetworkPolicies; " in lines["ok"]

    lines = doctor(good, "-f", good.file, as_user)
    assert lines["problem"] + lines["warning"] == []
    assert checks(lines["cannot tell"]) == ["kuberay", "network", "storage", "gpus", "pods", "fit"]
    assert {"crd", "operator", "rights", "manifest", "pods", "quota", "claims"} <= set(checks(lines["ok"]))
    until("the probes' pods to go", lambda: object_names(NAMESPACE) <= before, 30)


@pytest.mark.usefixtures("gpu_nodes", "as_user")
def test_all_mistakes_are_reported_at_once(new_run):
    bad = new_run(
        "bad",
        NAMESPACE,
        cluster={
            "head": {"podTemplate": {"spec": {"hostNetwork": True}}},
            "trainer": {"gpus": 8, "gpuType": "H1000", "memory": "64Mi"},
        },
        storage={"claimName": "nrl-worksapce"},
        env=[{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hugging-face", "key": "tokn"}}}],
    )
    lines = doctor(bad, "-f", bad.file)
    assert "gpus: H100: 8 GPUs on 1 node, up to 8 in one, 8 free; " in lines["ok"]
    expected = ["violates PodSecurity", "mean H100?", "team allows 4", "mean nrl-workspace?", "mean token?"]
    assert len(lines["problem"]) == len(expected), lines["problem"]
    for line, words in zip(lines["problem"], expected, strict=True):
        assert words in line


def test_run_names_complete(as_user, new_run):
    new_run("tab", NAMESPACE, suspend=True).apply()
    environment = {"PATH": f"{PLUGIN.parent}:{os.environ['PATH']}", "KUBECONFIG": str(KUBECONFIG)}
    words = ("kubectl", "__complete", "nrl", "status", as_user, "-n")
    assert run(*words, NAMESPACE, "test-", env=environment) == "test-tab\n:4\n"
    assert run(*words, "default", "", env=environment) == ":4\n"


@pytest.mark.slow
def test_images(as_user, new_run):
    absent = new_run("image", NAMESPACE, image=NO_IMAGE, cluster={"head": NEVER_PULL})
    (line,) = doctor(absent, "--image", as_user)["ok"]
    assert "torch" in line
    (line,) = doctor(absent, "--image", "-f", absent.file, as_user)["problem"]
    assert "ErrImageNeverPull" in line

    process = absent.start_nrl("doctor", "--image", "-f", absent.file, "--set=cluster.head.cpu=999")
    assert any("Insufficient cpu" in line for line in process.stderr)
    assert absent.kubectl("get", "rayclusters", "--output=name") == ""
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    until("the probes and their pods to go", lambda: not any("nrl-doctor-" in name for name in object_names(NAMESPACE)))
