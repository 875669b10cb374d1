"""The verbs and the client that change runs, with the real kubectl and API server. The tests write the statuses."""

import io
import json
import os
import signal
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest

import nrl as client
from e2e.cluster import tools
from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.launch import resuming, serving
from kubectl_nrl.launch.follow import RunEndedError
from kubectl_nrl.launch.run_changes import RunChanges
from kubectl_nrl.storage.client import StorageClient
from nrl_api.errors import UserError
from tests.support.api_server import oldest_api_server
from tests.support.bad_specs.runs import BAD_SPECS
from tests.support.common import manifest, write_manifest

pytestmark = pytest.mark.slow
NAMESPACES = (f"test-{number}" for number in count())
HELD_OUT = {"eval": [{"path": "org/held"}]}
DIRECTORY = "/workspace/runs/demo-0123abcd"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with oldest_api_server(tmp_path_factory.mktemp("kubernetes")) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.environ["PATH"])
        patch.setenv("KUBECACHEDIR", str(tmp_path_factory.mktemp("cache")))
        tools.clients()
        server.install_crds()
        yield server


@pytest.fixture
def kubectl(server, tmp_path, monkeypatch):
    """Makes a new namespace the current one."""
    namespace = next(NAMESPACES)
    server.request("/api/v1/namespaces", {"metadata": {"name": namespace}})
    config = server.kubeconfig()
    config["contexts"][0]["context"]["namespace"] = namespace
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Kubectl()


def set_status(kubectl, name, phase, **fields):
    checkpoints = [{"step": 100, "path": "p"}, {"step": 75, "path": "p"}, {"step": 50, "path": "p", "best": True}]
    generation = kubectl.get_run(name)["metadata"]["generation"]
    status = {"phase": phase, "observedGeneration": generation, "runDirectory": DIRECTORY, "checkpoints": checkpoints}
    patch = json.dumps({"status": status | {"progress": {"step": 100, "totalSteps": 100}} | fields})
    kubectl("patch", "rlrun", name, "--subresource=status", "--type=merge", f"--patch={patch}")


def create(kubectl, phase, name="demo", status=None, **changes):
    kubectl("create", "--filename=-", body=manifest(name, **changes))
    set_status(kubectl, name, phase, **status or {})


def spec_of(kubectl, name="demo"):
    return kubectl.get_run(name)["spec"]


def test_the_server_refuses_what_validate_refuses(kubectl):
    for changes, field, _ in BAD_SPECS:
        with pytest.raises(KubectlError, match=field):
            kubectl("create", "--filename=-", body=manifest(**changes))


@pytest.mark.parametrize("phase", ["Succeeded", "Failed", "Suspended", "Running"])
def test_a_manifest_may_be_edited_once_its_run_is_at_rest(kubectl, phase):
    def apply(**changes):
        kubectl("apply", "--server-side", "--filename=-", body=manifest(queue="team", **changes))

    apply(cluster={"rollout": {"replicas": 1}})
    set_status(kubectl, "demo", phase)
    edits = {"training": {"steps": 200}, "cluster": {"rollout": {"replicas": 2, "cpu": 3}}}
    if phase == "Running":
        with pytest.raises(KubectlError, match=r"spec\.training: can change only while the run is stopped"):
            apply(training=edits["training"], cluster={"rollout": {"replicas": 1}})
        with pytest.raises(KubectlError) as refusal:  # The CRD has these rules, and is checked before the policy.
            apply(**edits)
        for words in ("all but replicas", "admitted at its size", "is stopped or has ended"):
            assert words in str(refusal.value)
    else:
        apply(**edits)
        assert spec_of(kubectl)["training"]["steps"] == 200
    with pytest.raises(KubectlError, match=r"(is invalid|Invalid\)): spec\.model: cannot change"):
        apply(model={"name": "other"}, cluster={"rollout": {"replicas": 1}})


def test_scaling_is_held_to_the_rules_of_an_edit(kubectl):
    create(kubectl, "Running", queue="team", cluster={"rollout": {"replicas": 1}})
    with pytest.raises(KubectlError, match="admitted at its size"):
        kubectl("scale", "rlrun/demo", "--replicas=2")
    create(kubectl, "Suspended", "generating", mode="generate", buffer={"kind": "files", "path": "/workspace/buffer"})
    with pytest.raises(KubectlError, match="the engines take the pods of"):
        kubectl("scale", "rlrun/generating", "--replicas=2")


def test_a_finished_run_goes_on_with_changes(nrl, kubectl):
    create(kubectl, "Succeeded", env=[{"name": "KEY", "value": "old-secret"}], rollout={"temperature": 0.5})
    assert "has finished all of its 100 steps; ask for more" in nrl("resume", "demo", "--set=training.seed=1")[2]
    assert "at step 100 already" in nrl("resume", "demo", "--set=training.steps=60")[2]
    assert "spec.model: cannot change" in nrl("resume", "demo", "--set=model.name=other")[2]
    assert "did you mean steps?" in nrl("resume", "demo", "--set=training.step=3")[2]
    assert "make a sweep" in nrl("resume", "demo", "--set=training.steps=200,300")[2]
    assert kubectl.get_run("demo")["metadata"]["generation"] == 1

    settings = ("training.steps=150", "rollout.temperature=null", "env[0].value=new-secret")
    code, out, _ = nrl("resume", "demo", *(f"--set={setting}" for setting in settings))
    assert code == 0
    assert out.splitlines() == [
        "Changing training.steps: 100 -> 150",
        "Changing rollout.temperature: 0.5 -> 1.0",
        "Changing env[0].value: (not recorded) -> (not recorded)",
        "rlrun.nrl.dev/demo resumed",
    ]
    spec = spec_of(kubectl)
    assert spec["training"]["steps"] == 150
    assert spec["env"][0]["value"] == "new-secret"
    assert spec["resume"] == {"count": 1}


@pytest.mark.parametrize(
    ("phase", "suspend", "status", "request_after"),
    [
        ("Failed", False, {}, {"count": 1}),
        ("Suspended", True, {}, None),
        ("Suspended", False, {}, {"count": 1}),
        ("Suspended", True, {"sweep": {"stopped": "It lost"}}, {"count": 1}),
        ("Running", False, {}, None),
    ],
)
def test_a_plain_resume(nrl, kubectl, phase, suspend, status, request_after):
    create(kubectl, phase, status=status, suspend=suspend)
    assert nrl("resume", "demo")[1] == f"rlrun.nrl.dev/demo {'is not stopped' if phase == 'Running' else 'resumed'}\n"
    assert spec_of(kubectl).get("resume") == request_after
    assert spec_of(kubectl)["suspend"] is False


def test_a_running_run_takes_a_change_and_is_never_left_stopped(nrl, kubectl):
    create(kubectl, "Running")
    assert "goes on with the changes" in nrl("resume", "demo", "--set=training.learningRate=0.5")[1]
    spec = spec_of(kubectl)
    assert spec["training"]["learningRate"] == 0.5
    assert spec["suspend"] is False
    assert "stop it first" in nrl("resume", "demo", "--step=50", "--yes")[2]


def test_a_used_up_deadline_must_be_raised(nrl, kubectl):
    usage = {"usage": {"activeSeconds": 61, "countedAt": "2026-01-01T00:00:00Z"}}
    create(kubectl, "Failed", status=usage, deadlines={"runSeconds": 60})
    assert "has used 61 s of its 60; raise it" in nrl("resume", "demo")[2]
    assert nrl("resume", "demo", "--set=deadlines.runSeconds=600")[0] == 0


def test_going_back_asks_first(nrl, kubectl, monkeypatch):
    create(kubectl, "Succeeded")
    assert "choose step 100, 75 or 50" in nrl("resume", "demo", "--step=60")[2]
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    code, _, err = nrl("resume", "demo", "--step=50")
    assert code == 1
    assert "steps 51 to 100, and the checkpoints of step 75, 100. Go back? [y/N]" in err
    with pytest.raises(client.UserError, match="pass delete_later_steps=True"):
        client.Client().get("demo").resume(step=50)
    assert "resume" not in spec_of(kubectl)

    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert nrl("resume", "demo", "--step=50")[1] == "rlrun.nrl.dev/demo resumed from step 50\n"
    assert spec_of(kubectl)["resume"]["rewind"]["step"] == 50
    set_status(kubectl, "demo", "Failed")
    nrl("resume", "demo")
    assert spec_of(kubectl)["resume"] == {"count": 2}


def test_an_edit_made_while_it_asks_is_not_overwritten(kubectl):
    def edit_and_agree(_):
        return kubectl("patch", "rlrun", "demo", "--type=merge", '--patch={"spec": {"training": {"seed": 7}}}')

    create(kubectl, "Failed")
    with pytest.raises(UserError, match="was edited meanwhile"):
        resuming.resume(kubectl, "demo", RunChanges(step=50, confirm=edit_and_agree))
    assert spec_of(kubectl)["training"]["seed"] == 7


def test_new_code_is_uploaded_before_the_spec_names_it(nrl, kubectl, monkeypatch, tmp_path):
    uploads = []  # This server has no nodes, so a stand-in takes the upload.
    monkeypatch.setattr(
        StorageClient, "upload", lambda _, run, file, digest, place: uploads.append((spec_of(kubectl), place))
    )
    create(kubectl, "Failed", rewards=[{"name": "mine:score"}], code={"snapshot": "0" * 64})
    assert "holds none of the run's code; name its folder with --project" in nrl("resume", "demo", "--new-code")[2]
    (tmp_path / "project/mine.py").write_text("def score(): ...")
    assert "Changing the project's code" in nrl("resume", "demo", "--new-code")[1]
    ((spec_at_upload, place),) = uploads
    assert spec_at_upload["code"]["snapshot"] == "0" * 64
    assert place == f"/workspace/code/{spec_of(kubectl)['code']['snapshot']}.tar.gz"


def test_a_pruned_run_neither_resumes_nor_claims_to_have_files(nrl, kubectl):
    create(kubectl, "Failed")
    kubectl("annotate", "rlrun", "demo", "nrl.dev/pruned=true")
    assert "was pruned" in nrl("resume", "demo")[2]
    assert nrl("delete", "demo")[1] == "rlrun.nrl.dev/demo deleted\n"


def test_a_sweep_is_compared_stopped_and_deleted_by_its_label(nrl, kubectl):
    api = client.Client()
    runs = api.sweep(manifest("lr", data=HELD_OUT), {"training.learningRate": [0.1, 0.2, 0.3]}, {"sweep.maxRunning": 1})
    create(kubectl, "Running", "bystander")
    best = {"bestEvaluation": {"step": 25, "metric": "eval/test/reward", "value": 0.75}}
    listed = {
        "evaluations": [{"step": step, "metrics": {"eval/test/reward": value}} for step, value in ((0, 0.5), (9, 0.25))]
    }
    set_status(kubectl, runs[0].name, "Succeeded", **best)
    set_status(kubectl, runs[1].name, "Running", **listed)
    set_status(kubectl, runs[2].name, "Queued")

    selector = "nrl.dev/sweep=lr"
    heading, *rows = nrl("list", "-l", selector)[1].splitlines()
    assert "training.learningRate   BEST eval/test/reward   AT STEP" in heading
    assert [row.split()[5:8] for row in rows] == [["0.1", "0.75", "25"], ["0.2", "0.5", "0"], ["0.3", "-", "-"]]
    assert api.compare(selector)["best"] == [0.75, 0.5, None]

    assert nrl("stop", "-l", " ")[0] == 2
    assert "no run in this namespace matches" in nrl("delete", "-l", "nrl.dev/sweep=other")[2]
    stopped = nrl("stop", "-l", selector, "--no-wait")[1].splitlines()
    assert stopped == [f"rlrun.nrl.dev/{run.name} asked to stop" for run in (runs[2], runs[1])]
    assert nrl("delete", "-l", selector)[0] == 0
    assert [run.name for run in api.runs()] == ["bystander"]
    assert spec_of(kubectl, "bystander")["suspend"] is False


def test_the_client_waits_for_the_outcome_of_the_latest_edit(kubectl, tmp_path):
    run = client.Client().launch(write_manifest(tmp_path / "run.yaml", manifest()), {"training.seed": 5})
    assert spec_of(kubectl)["training"]["seed"] == 5
    set_status(kubectl, "demo", "Succeeded")
    assert run.wait().phase is client.Phase.SUCCEEDED
    assert run.resume({"training.steps": 200}) == ["training.steps: 100 -> 200"]
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)
    set_status(kubectl, "demo", "Failed", message="the reward raised")
    with pytest.raises(client.RunEndedError, match="the reward raised"):
        run.wait()


def test_an_evaluation_is_a_run_of_its_own(nrl, kubectl):
    create(
        kubectl,
        "Succeeded",
        data=HELD_OUT,
        checkpoints={"best": {"metric": "eval/test/reward"}},
        evaluation={"everySteps": 5},
    )
    assert nrl("evaluate", "demo", "--no-wait")[1] == "rlrun.nrl.dev/demo-eval created\n"
    assert spec_of(kubectl, "demo-eval")["evaluation"]["run"] == DIRECTORY
    assert client.Client().get("demo").evaluate(checkpoint=75).name == "demo-eval-2"
    assert spec_of(kubectl, "demo-eval-2")["model"]["fromRun"] == {"name": DIRECTORY, "checkpoint": "75"}
    assert "choose step 100, 75 or 50" in nrl("evaluate", "demo", "--checkpoint=3")[2]
    assert f"are those of {DIRECTORY}" in nrl("download", "demo-eval", "--checkpoint=75")[2]


def test_launch_takes_a_runs_name_as_the_run_to_evaluate(kubectl):
    create(kubectl, "Succeeded")
    client.Client().launch(manifest("measure", mode="evaluate", data=HELD_OUT, evaluation={"run": "demo"}))
    assert spec_of(kubectl, "measure")["evaluation"]["run"] == DIRECTORY


def test_a_server_has_one_pod_like_an_engines(kubectl):
    hardware = {"trainer": {"replicas": 4, "gpus": 8}, "rollout": {"replicas": 2, "gpus": 8, "gpuType": "H100"}}
    create(kubectl, "Running", cluster=hardware, rollout={"tensorParallel": 2}, queue="team")
    server = serving.start_server(kubectl, kubectl.get_run("demo"), "best")
    assert server["spec"]["cluster"]["trainer"] == {"replicas": 1, "gpus": 2, "gpuType": "H100"}
    assert server["spec"]["queue"] == "team"
    assert server["spec"]["deadlines"]["runSeconds"] == 12 * 3600
    assert serving.request_of_server(server).gpus == 2
    assert serving.request_of_server(kubectl.get_run("demo")) is None


def test_an_export_must_go_where_it_lasts(nrl, kubectl):
    create(kubectl, "Succeeded")
    assert "give a path under /workspace or a URI" in nrl("export", "demo", "--to=/workspace/../tmp/model")[2]
    request = serving.export_request(kubectl.get_run("demo"), "best")
    assert request.checkpoint == "50"
    assert request.destination == "/workspace/models/demo-step-50"


def test_all_of_the_algorithm_but_its_name_may_change(nrl, kubectl):
    create(kubectl, "Suspended", suspend=True)
    assert "spec.algorithm.name: cannot change" in nrl("resume", "demo", "--set=algorithm.name=dapo")[2]
    assert nrl("resume", "demo", "--set=algorithm.groupSize=4", "--set=algorithm.kl.coefficient=0.1")[0] == 0
    assert spec_of(kubectl)["algorithm"]["kl"]["coefficient"] == 0.1


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({}, ["--set=resume.rewind.step=50"], "give --step"),
        ({"training": {"epochs": 2}}, ["--set=training.epochs=1"], "as with --set training.epochs=4"),
        ({"training": {"epochs": 2}}, ["--set=training.batchSize=512"], "has finished all"),
        ({"buffer": {"kind": "files"}}, ["--step=50", "--yes"], "keeps the later steps"),
        ({"warmUp": {"steps": 2}, "data": {"warmUp": {"path": "a/b"}}}, ["--set=warmUp.steps=5"], "cannot change"),
    ],
)
def test_a_resume_that_could_not_work_changes_nothing(nrl, kubectl, changes, flags, words):
    create(kubectl, "Succeeded", **changes)
    assert words in nrl("resume", "demo", *flags)[2]
    assert kubectl.get_run("demo")["metadata"]["generation"] == 1


@pytest.mark.parametrize("argument", ["--api-key", "--api_key=secret", "--host=127.0.0.2"])
def test_a_server_keeps_its_own_key_and_address(nrl, kubectl, argument):
    create(kubectl, "Succeeded")
    assert "nrl chooses the server's address and key" in nrl("serve", "demo", "--", argument)[2]


def test_a_server_is_deleted_whatever_ends_the_block_or_the_wait(kubectl, monkeypatch):
    """No pod runs here, so the wait for it and the forwarded port are stand-ins."""

    def serve_until(error):
        with pytest.raises(error), serving.connected(kubectl, serving.start_server(kubectl, run, "best")):
            raise RunEndedError("another run has ended")
        return [item["metadata"]["name"] for item in kubectl.json("get", "rlruns")["items"]]

    create(kubectl, "Succeeded")
    run = kubectl.get_run("demo")
    monkeypatch.setattr(serving, "forward_port", lambda *_: nullcontext(SimpleNamespace(port=1)))
    monkeypatch.setattr(serving, "_wait_for_server", lambda *_: ("pod", "key"))
    assert serve_until(RunEndedError) == ["demo"]
    monkeypatch.setattr(serving, "_wait_for_server", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert serve_until(SystemExit) == ["demo"]
