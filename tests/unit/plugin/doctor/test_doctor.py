"""`doctor`, against a stand-in for kubectl. e2e/test_doctor.py has the real cluster."""

import signal
import subprocess

import pytest

from e2e.cluster.shell import until
from kubectl_nrl.doctor import image
from kubectl_nrl.doctor.rights import RIGHTS_BY_VERB
from kubectl_nrl.main import app, normalized
from nrl_api.names import CHECK_IMAGE_ANNOTATION, RESOURCE
from tests.support.common import PLUGIN, PROGRAM, manifest, write_manifest
from tests.support.plugin.doctor_world import (
    GPU,
    OUTSIDE_THE_NAMESPACE,
    apis,
    assert_lines,
    claim,
    named,
    node,
    operators,
)

TOKEN = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hugging-face", "key": "token"}}}
H100 = {"gpus": 8, "gpuType": "NVIDIA-H100"}


def test_a_healthy_cluster_and_run(doctor, world):
    lines = doctor(cluster={"trainer": H100}, env=[TOKEN], envFrom=[{"configMapRef": {"name": "settings"}}])
    assert lines["problem"] + lines["warning"] + lines["cannot tell"] == []
    assert "gpus: NVIDIA-H100: 16 GPUs on 2 nodes, up to 8 in one, 12 free" in lines["ok"]
    assert "fit: the 2 pods fit together now" in lines["ok"]
    assert [document["kind"] for document in world.created] == ["RLRun", "RLRun", "NetworkPolicy", "Pod", "Pod"]
    assert all(probe["spec"]["suspend"] for probe in world.created[:2])


def test_every_mistake_of_a_run_is_reported_at_once(doctor, world):
    world.change(objects={"resourcequotas": [named("team", spec={"hard": {f"requests.{GPU}": "4"}})]})
    lines = doctor(
        "--set=cluster.trainer.memory=2Ti",
        cluster={"trainer": H100 | {"gpuType": "NVIDIA-H10"}, "head": {"nodeSelector": {"pool": "a"}}},
        storage={"claimName": "nrl-worksapce"},
        code={"git": {"url": "https://example.com/a", "secretName": "git"}},
        env=[TOKEN | {"valueFrom": {"secretKeyRef": {"name": "hugging-face", "key": "tokn"}}}],
        envFrom=[{"secretRef": {"name": "extra", "optional": True}}],
        mounts=[{"mountPath": "/a", "configMap": {"name": "setings"}}],
    )
    assert_lines(
        lines["problem"],
        "spec.cluster.head.nodeSelector: no node has the label pool=a",
        "spec.cluster.trainer.gpuType: no node has GPUs of the type NVIDIA-H10; did you mean NVIDIA-H100?",
        "spec.cluster.trainer.memory: a pod needs 2Ti memory, which no node that suits it otherwise has",
        f"the run needs 8 requests.{GPU}, but team allows 4",
        "spec.storage.claimName: there is no claim nrl-worksapce in research; did you mean nrl-workspace?",
        "spec.code.git.secretName: there is no Secret git",
        "spec.env[0].valueFrom.secretKeyRef: the Secret hugging-face has no key tokn; did you mean token?",
        "spec.mounts[0].configMap: there is no ConfigMap setings in research; did you mean settings?",
    )
    assert_lines(lines["warning"], "spec.envFrom[0].secretRef: there is no Secret extra")


def test_an_ordinary_user_is_told_what_was_not_checked(doctor, world):
    world.change(denied=OUTSIDE_THE_NAMESPACE)
    lines = doctor(
        cluster={"trainer": H100}, storage={"claimName": None, "uri": "s3://runs", "secretName": "hugging-face"}
    )
    assert_lines(
        lines["cannot tell"],
        "kuberay: ",
        "network: ",
        "storage: ",
        "gpus: ",
        "pods: what the chart's values add",
        "fit: ",
    )
    assert_lines(lines["problem"], "has no key AWS_ACCESS_KEY_ID", "has no key AWS_SECRET_ACCESS_KEY")
    assert "operator: it answered a run in research" in lines["ok"]


def test_a_secret_for_azure_needs_one_of_its_keys(doctor):
    lines = doctor(storage={"claimName": None, "uri": "az://runs", "secretName": "hugging-face"})
    assert_lines(lines["problem"], "has no key AZURE_STORAGE_CONNECTION_STRING")


def test_no_probe_is_made_that_could_not_be_deleted(doctor, world):
    world.change(denied=[f"delete {RESOURCE}", "create pods/portforward", "list pods", "create pods", "get secrets"])
    lines = doctor(env=[TOKEN], **PROGRAM)
    assert world.created == lines["problem"] == []
    assert_lines(
        lines["cannot tell"],
        "operator: ",
        "network: ",
        "how many are free",
        "head pod",
        "trainer pod",
        "room now",
        "a Secret",
    )
    assert "you may not create pods/portforward (for serve, debug --ide, dashboard)" in lines["warning"][-1]


def test_the_rights_of_every_verb_that_reaches_a_cluster_are_known():
    verbs = {command.name for command in app.registered_commands if "kubeconfig" in command.callback.__annotations__}
    assert verbs - {"doctor"} <= RIGHTS_BY_VERB.keys()


def test_a_bare_cluster(doctor, world):
    objects = {"nodes": [node("cpu")], "persistentvolumeclaims": [], "deployments.apps": []}
    world.change(raw={"/apis": apis(), "/version": {"gitVersion": "v1.28.9-gke.1"}}, objects=objects)
    lines = doctor("-n", "absent")
    assert_lines(lines["problem"], "too old", "no namespace absent", "install nrl's Helm chart", "install KubeRay 1.5")
    assert_lines(lines["warning"], "no ReadWriteMany claim", f"no node offers {GPU}")


def test_an_old_installation_that_does_not_watch_the_namespace(doctor, world):
    old_schemas = {"dev.nrl.v1alpha1.RLRun": {"properties": {"spec": {"properties": {"code": None}}}}}
    world.change(
        statuses=[{}],
        raw={"/openapi/v3/apis/nrl.dev/v1alpha1": {"components": {"schemas": old_schemas}}},
        objects={"deployments.apps": operators(kuberay="v1.4.2", watchNamespaces=["other"])},
    )
    lines = doctor("--timeout=1")
    assert_lines(
        lines["problem"],
        "did not answer a run in 1 s; add research to the chart's watchNamespaces",
        "v1.4.2 is too old",
    )
    assert_lines(lines["warning"], "lacks spec.code; upgrade")


def test_a_bad_manifest_and_an_unreachable_cluster(world, nrl, tmp_path):
    world.change(outage="The connection to the server \x1b]0;x was refused")
    code, out, _ = nrl("doctor", "-f", write_manifest(tmp_path / "run.yaml", manifest(trainig={}, image=1)))
    assert code == 1
    assert_lines(
        out.splitlines(), "problem   cluster    cannot reach", "spec.image", "did you mean training?", "", "3 problems"
    )
    assert "\x1b" not in out


def test_what_the_api_server_refuses(doctor, world):
    world.change(refusals={"RLRun": "Error from server (AlreadyExists)", "Pod": "violates PodSecurity"})
    malformed_template = {"spec": {"containers": [{"name": "ray", "resources": {"limits": {"cpu": "lots"}}}]}}
    lines = doctor(cluster={"trainer": {"podTemplate": malformed_template}}, storage=None)
    assert_lines(
        lines["problem"], "needs a claim", "refuses a head pod: violates", "limits.cpu: Value error, lots is not a"
    )
    assert_lines(lines["warning"], "a run named demo exists")


def test_the_charts_pod_template_counts(doctor, world):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    site = {"podTemplate": {"spec": {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H100"}, "volumes": volumes}}}
    world.change(objects={"deployments.apps": operators(site=site)})
    assert_lines(
        doctor(cluster={"trainer": H100})["problem"],
        f"spec.cluster.head.tolerations: every node that suits it has a taint; tolerate {GPU}=present:NoSchedule",
        "the chart's runs.podTemplate.spec.volumes[0].persistentVolumeClaim: there is no claim data",
    )


@pytest.mark.parametrize(
    ("cluster", "changes", "verdict", "words"),
    [
        ({"trainer": H100 | {"replicas": 3}}, {}, "problem", "the nodes hold 2 such pods, not 3"),
        ({"trainer": H100 | {"replicas": 2}, "rollout": {"gpus": 1}}, {}, "problem", "4 pods do not fit together"),
        ({"trainer": H100 | {"replicas": 2}}, {}, "warning", "too many nodes are busy"),
        (
            {"trainer": {"gpus": 16}},
            {"raw": {"/apis": apis("nrl.dev/v1alpha1", "ray.io/v1", "karpenter.sh/v1")}},
            "warning",
            "unless the autoscaler adds nodes; the most is 8",
        ),
    ],
    ids=["replicas", "together", "busy", "autoscaler"],
)
def test_a_run_that_is_too_large(doctor, world, cluster, changes, verdict, words):
    world.change(**changes)
    assert_lines(doctor(cluster=cluster)[verdict], words)


def test_claims_that_will_not_do(doctor, world):
    claims = [
        claim("nrl-workspace", "ReadWriteOnce"),
        claim("late", phase="Pending", storageClassName="disk"),
        claim("lost", phase="Pending", storageClassName="dsk"),
        claim("one", "ReadWriteOncePod"),
        claim("read", "ReadOnlyMany"),
        claim("written", "ReadOnlyMany"),
    ]
    world.change(objects={"persistentvolumeclaims": claims})
    mounts = [
        {"mountPath": f"/{name}", "persistentVolumeClaim": {"claimName": name}, "readOnly": name == "read"}
        for name in ("late", "lost", "one", "read", "written")
    ]
    assert_lines(
        doctor(cluster={"trainer": H100}, mounts=mounts)["problem"],
        "serves one node, but its 2 pods need several",
        "class that does not exist; did you mean disk?",
        "serves one pod, but 2 mount it",
        "claim written (Bound, ReadOnlyMany) is mounted for writing",
    )
    world.change(objects={"persistentvolumeclaims": claims, "nodes": [node("a"), node("b")]})
    assert "its 2 pods may land on several" in doctor(suspend=False)["warning"][-1]
    world.change(objects={"persistentvolumeclaims": claims, "nodes": [node("only")]})
    assert "claims: spec.storage.claimName: claim nrl-workspace (Bound, ReadWriteOnce)" in doctor(suspend=False)["ok"]


def test_an_image_passes_after_a_failed_pull(doctor, world):
    waiting = {"phase": "Pending", "message": "ErrImagePull: try again"}
    world.change(statuses=[waiting, waiting, {"phase": "Succeeded", "message": "torch 2.13"}])
    lines = doctor("--image")
    assert lines["ok"] == ["image: the site's CPU image: torch 2.13"]
    assert lines["notes"].count("ErrImagePull") == 1
    (probe,) = world.created
    assert probe["metadata"]["annotations"] == {CHECK_IMAGE_ANNOTATION: "true"}
    assert probe["spec"].keys() == {"model", "data", "rewards", "deadlines", "ttlSecondsAfterFinished"}


@pytest.mark.parametrize(("flags", "name"), [(["--image"], "mine:1"), (["--image", "other:2"], "other:2")])
def test_a_runs_image_has_problems(doctor, world, flags, name):
    world.change(statuses=[{"phase": "Failed", "message": "2 problems", "problems": ["no vllm", "old torch"]}])
    lines = doctor(*flags, image="mine:1", code={"path": "/a"}, suspend=True, env=[TOKEN])
    assert lines["problem"] == [f"image: {name}: no vllm", f"image: {name}: old torch"]
    (probe,) = world.created
    assert probe["spec"]["image"] == name
    assert probe["spec"]["env"] == [TOKEN]
    assert not probe["spec"].keys() & {"code", "storage", "suspend"}


@pytest.mark.parametrize(
    ("status", "words"),
    [({"phase": "Pending", "message": "ImagePullBackOff"}, "check its name"), ({}, "operator: it did not answer")],
)
def test_an_image_check_gives_up(doctor, world, monkeypatch, status, words):
    monkeypatch.setattr(image, "_PULL_SECONDS", 0.05)
    world.change(statuses=[status])
    assert_lines(doctor("--image", "absent:1", "--timeout=1")["problem"], words)


@pytest.mark.integration
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_probe_is_deleted(world, signal_number):
    world.change(statuses=[{"phase": "Pending", "message": "Pulling"}])
    process = subprocess.Popen([PLUGIN, "doctor", "--image"])
    until("the probe", lambda: world.created, 60, every=0.05)
    process.send_signal(signal_number)
    assert process.wait(60) == 130
    assert not world.leftovers


def test_wrong_command_lines_create_nothing(world, nrl, tmp_path):
    program = write_manifest(tmp_path / "run.yaml", manifest(**PROGRAM))
    for arguments, words in [
        (["--set", "a=b"], "name one with -f"),
        (["--image", "two words"], "--image: spec.image: must be text without spaces"),
        (["--image", ""], "--image: spec.image"),
        (["--image", "-f", program], "spec.entrypoint"),
    ]:
        code, _, err = nrl("doctor", *arguments)
        assert code == 1
        assert words in err
    assert world.calls == []


def test_the_manifests_namespace_is_the_one_checked(doctor):
    assert "operator: it answered a run in other" in doctor("--set=metadata.namespace=other", suspend=False)["ok"]
    assert_lines(
        doctor("--set=metadata.namespace=other", "-n", "research", suspend=False)["problem"], "but -n says research"
    )


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("doctor --image", "doctor --image=auto"),
        ("-n a doctor --image -f -", "doctor -n a --image=auto -f -"),
        ("doctor --image a:1", None),
        ("launch --keep-cluster --follow", "launch --keep-cluster=30m --follow"),
        ("launch --keep-cluster 5m", None),
        ("launch --image", None),
        ("launch --keep-cluster -- --keep-cluster", "launch --keep-cluster=30m -- --keep-cluster"),
        ("-n a exec run -- doctor --image -n b", "exec -n a run -- doctor --image -n b"),
        ("", None),
    ],
)
def test_a_bare_flag_gets_its_value(typed, expected):
    assert normalized(typed.split()) == (expected or typed).split()


def test_sandboxes_count_towards_the_fit_and_the_quota(doctor, world):
    world.change(objects={"resourcequotas": [named("team", spec={"hard": {"pods": "100"}})]})
    lines = doctor(sandbox={"size": 100, "memory": "100Gi"}, workflow={"tools": ["python"]})
    assert_lines(lines["problem"], "spec.sandbox.size: the nodes hold", "the run needs 103 pods, but team allows 100")
