"""What `--local` freezes, and what `--from` names."""

import os

import pytest

from kubectl_nrl import main
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.launch import resume_from, submit
from kubectl_nrl.local import code_snapshot, launch
from kubectl_nrl.manifest.loading import load
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import JobConfig
from nrl_api.spec.recovery import Storage
from nrl_api.storage.run_directory import RunDirectory
from tests.support.code_sources import fill
from tests.support.common import tiny_run, write_manifest


def freeze(home, new_code=False, **changes):
    manifest = load(str(write_manifest(home / "run.yaml", tiny_run(**changes))))
    directory = RunDirectory(home / "out")
    code_snapshot.update(manifest, directory, new_code=new_code)
    run = JobConfig(name="tiny", attempt=1, spec=manifest.run.spec, run_directory="", channel="", door="")
    directory.write_record(run.record({}, {}))
    return directory.code / "project"


def test_only_code_is_copied_however_large_the_rest_is(tmp_path):
    files = ["graders.py", "prompt.txt", "table.bin", "sums.jsonl", "model/config.json", ".env", "out/logs/x.txt"]
    os.truncate(fill(tmp_path, dict.fromkeys(files, "")) / "table.bin", 10**11)
    found = {path.name: path.is_symlink() for path in freeze(tmp_path).iterdir()}
    assert found == {"graders.py": False, "prompt.txt": False, "run.yaml": False, "table.bin": True}


@pytest.mark.parametrize(
    ("saved", "changes", "expected"),
    [
        (True, {"training": {"steps": 9}}, "old"),
        (False, {}, "new"),
        (True, {"new_code": True}, "new"),
        (True, {"rewards": [{"name": "graders:other"}]}, "new"),
    ],
)
def test_edits_reach_a_run_that_resumes_only_when_asked_for(tmp_path, capsys, saved, changes, expected):
    freeze(fill(tmp_path, {"graders.py": "old"}))
    fill(tmp_path, {"graders.py": "new"} | ({"out/checkpoints/step-1/manifest.json": ""} if saved else {}))
    assert (freeze(tmp_path, **changes) / "graders.py").read_text() == expected
    assert ("--new-code" in capsys.readouterr().err) is (expected == "old")


def test_what_a_program_wrote_beside_its_code_outlasts_new_code(tmp_path):
    project = fill(freeze(fill(tmp_path, {"graders.py": "", "old.py": ""})), {"results/a.txt": ""})
    (tmp_path / "old.py").unlink()
    freeze(tmp_path)
    assert {path.name for path in project.iterdir()} == {"graders.py", "run.yaml", "results"}


def test_new_code_neither_overwrites_a_programs_file_nor_removes_one_among_the_libraries(tmp_path):
    project = freeze(fill(tmp_path, {"graders.py": ""}))
    fill(project.parent, {"project/notes.txt": "the program's", "libraries/0/lib/cache.bin": "the program's"})
    freeze(tmp_path)
    assert (project.parent / "libraries/0/lib/cache.bin").exists()
    with pytest.raises(UserError, match=r"project/notes\.txt was not written by nrl"):
        freeze(fill(tmp_path, {"notes.txt": "the user's"}))
    assert (project / "notes.txt").read_text() == "the program's"


def test_a_folder_of_the_users_own_code_is_no_run_directory(tmp_path):
    fill(tmp_path, {"graders.py": "", "out/code/libraries/mine.py": ""})
    with pytest.raises(UserError, match="holds files that no run wrote"):
        freeze(tmp_path)
    assert (tmp_path / "out/code/libraries/mine.py").exists()


def test_a_sweep_is_frozen_before_its_first_run_and_outlasts_a_failure(tmp_path, nrl, monkeypatch):
    def attempt(manifest, directory, _):
        fill(tmp_path, {"graders.py": "edited"})
        raise UserError((directory.code / "project/graders.py").read_text())

    monkeypatch.setattr(launch, "_run_attempt", attempt)
    file = write_manifest(fill(tmp_path, {"graders.py": "first"}) / "run.yaml", tiny_run(storage=None))
    code, _, errors = nrl("launch", "-f", file, "--local", "-o", tmp_path / "out", "--set=training.seed=0,1")
    assert (code, errors.splitlines()) == (1, ["error: tiny-seed-0: first", "error: tiny-seed-1: first"])
    assert not (tmp_path / "out/tiny-seed-1/code/project/out").exists()


class OneRun:
    """In place of kubectl."""

    def get_run(self, name):
        checkpoints = [{"step": 8, "path": "/d/8"}, {"step": 4, "path": "/d/4", "best": True}] * (name == "old")
        status = {"phase": "Failed", "runDirectory": "/d", "checkpoints": checkpoints}
        if name == "live":
            status |= {"phase": "Running", "checkpoints": [{"step": step, "path": f"/d/{step}"} for step in (3, 2, 1)]}
        origin = {"resumeFrom": {"path": "/first", "state": "full"}} if name == "typo" else {}
        return {"spec": {"storage": {"claimName": "a"}} | origin, "status": status}


@pytest.mark.parametrize(
    ("source", "path"), [("old", "/d"), ("old@8", "/d/8"), ("old@best", "/d/4"), ("typo", "/first")]
)
def test_from_names_a_checkpoint(source, path):
    assert resume_from.on_cluster(OneRun(), source, Storage(claimName="a")) == path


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
        resume_from.on_cluster(OneRun(), source, Storage(claimName=claim))


def test_replacing_a_live_run_does_not_cost_the_checkpoint_to_go_back_to():
    assert [resume_from.on_cluster(OneRun(), *each) for each in (["live@1", None], ["live@2", None, ["live"]])] == [
        "/d/1",
        "/d/2",
    ]
    with pytest.raises(UserError, match="would then remove step 1"):
        resume_from.on_cluster(OneRun(), "live@1", None, ["live"])


def test_from_takes_a_folder_with_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resume_from.on_this_machine("out@20") == f"{tmp_path}/out/checkpoints/step-20"


@pytest.fixture
def launched_from(tmp_path, monkeypatch, capsys):
    """The cluster is a stand-in, with a run whose rate was patched. Gives the new run's `resumeFrom` and the notes."""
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
