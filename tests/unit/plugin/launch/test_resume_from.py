"""The checkpoint that `launch --from` names."""

import pytest

from kubectl_nrl import main
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.launch import resume_from, submit
from nrl_api.errors import UserError
from nrl_api.spec.recovery import Storage
from tests.support.common import tiny_run, write_manifest


class FakeKubectl:
    def get_run(self, name):
        checkpoints = [{"step": 8, "path": "/d/8"}, {"step": 4, "path": "/d/4", "best": True}] * (name == "old")
        status = {"phase": "Failed", "runDirectory": "/d", "checkpoints": checkpoints}
        if name == "live":
            status |= {"phase": "Running", "checkpoints": [{"step": step, "path": f"/d/{step}"} for step in (3, 2, 1)]}
        origin = {"resumeFrom": {"path": "/first", "state": "full"}} if name == "typo" else {}
        return {"spec": {"storage": {"claimName": "a"}} | origin, "status": status}


def path_on_cluster(source, storage, replaced=()):
    return resume_from.on_cluster(resume_from.find_source(FakeKubectl(), source, storage), source, storage, replaced)


@pytest.mark.parametrize(
    ("source", "path"), [("old", "/d"), ("old@8", "/d/8"), ("old@best", "/d/4"), ("typo", "/first")]
)
def test_from_names_a_checkpoint(source, path):
    assert path_on_cluster(source, Storage(claimName="a")) == path


@pytest.mark.parametrize(
    ("source", "claim", "words"),
    [
        ("old@5", "a", "it has 8, 4"),
        ("old@", "a", "write it as RUN, RUN@200"),
        ("empty", "a", "has no checkpoint"),
        ("old", "b", "on the claim a"),
    ],
)
def test_from_says_what_is_wrong(source, claim, words):
    with pytest.raises(UserError, match=words):
        path_on_cluster(source, Storage(claimName=claim))


def test_replacing_a_live_run_does_not_cost_the_checkpoint_to_go_back_to():
    assert path_on_cluster("live@1", None) == "/d/1"
    assert path_on_cluster("live@2", None, ["live"]) == "/d/2"
    with pytest.raises(UserError, match="would then remove step 1"):
        path_on_cluster("live@1", None, ["live"])


def test_from_takes_a_folder_with_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resume_from.on_this_machine("out@20") == f"{tmp_path}/out/checkpoints/step-20"


@pytest.fixture
def launched_from(tmp_path, monkeypatch, capsys):
    """Launches on a fake cluster whose run has a patched learning rate. Returns `resumeFrom` and the notes."""
    created = []

    def run(_, name):
        source = tiny_run(name, training={"learningRate": 0.0002}, code={"snapshot": "a" * 64})
        return source | {"status": {"runDirectory": "/d", "checkpoints": [{"step": 8, "path": "/d/8"}]}}

    def create(_, manifests, replacing):
        created[:] = [manifest.run.as_written() for manifest in manifests]
        return created

    def launch_from(*arguments, **changes):
        file = write_manifest(tmp_path / "run.yaml", tiny_run(**changes))
        assert main.run(["launch", "-f", str(file), *arguments]) == 0, capsys.readouterr().err
        return created[0]["spec"]["resumeFrom"], capsys.readouterr().err

    monkeypatch.setattr(Kubectl, "get_run", run)
    monkeypatch.setattr(submit, "submit", create)
    return launch_from


def test_from_takes_a_state_on_the_command_line_and_says_what_differs(launched_from):
    resumed_from, notes = launched_from("--from", "sft", "--set", "resumeFrom.state=weights")
    assert resumed_from == {"path": "/d", "state": "weights"}
    assert set(notes.splitlines()) == {
        "Changed from sft:",
        "  training.learningRate: 0.0002 -> 0.003",
        "  the project's code or local data",
    }


@pytest.mark.parametrize(
    ("arguments", "state"),
    [
        (["--from", "sft"], "weights"),
        (["--replace", "--from", "tiny"], "full"),
        (["--replace", "--from", "tiny", "--set", "resumeFrom.state=weights"], "weights"),
    ],
)
def test_a_run_that_began_with_weights_alone_goes_on_in_full_when_it_is_replaced(launched_from, arguments, state):
    resumed_from, _ = launched_from(*arguments, resumeFrom={"path": "/sft", "state": "weights"})
    assert resumed_from["state"] == state
