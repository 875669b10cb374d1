"""The snapshot that `--local` takes of a run's code."""

import os

import pytest

from kubectl_nrl.local import code_snapshot, launch
from kubectl_nrl.manifest.loading import load
from nrl_api.errors import UserError
from nrl_api.protocol.job_config import JobConfig
from nrl_api.storage.run_directory import RunDirectory
from tests.support.code_sources import fill
from tests.support.common import tiny_run, write_manifest
from tests.support.killed_writes import killed_at_rename


def take_snapshot(home, new_code=False, **changes):
    manifest = load(str(write_manifest(home / "run.yaml", tiny_run(**changes))))
    directory = RunDirectory(home / "out")
    code_snapshot.update(manifest, directory, new_code=new_code)
    run = JobConfig(name="tiny", attempt=1, spec=manifest.run.spec, run_directory="", channel="", door="")
    directory.write_record(run.record({}, {}))
    return directory.code / "project"


def test_only_code_is_copied_however_large_the_rest_is(tmp_path):
    files = ["graders.py", "prompt.txt", "table.bin", "sums.jsonl", "model/config.json", ".env", "out/logs/x.txt"]
    os.truncate(fill(tmp_path, dict.fromkeys(files, "")) / "table.bin", 10**11)
    is_link = {path.name: path.is_symlink() for path in take_snapshot(tmp_path).iterdir()}
    assert is_link == {"graders.py": False, "prompt.txt": False, "run.yaml": False, "table.bin": True}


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
    take_snapshot(fill(tmp_path, {"graders.py": "old"}))
    fill(tmp_path, {"graders.py": "new"} | ({"out/checkpoints/step-1/manifest.json": ""} if saved else {}))
    assert (take_snapshot(tmp_path, **changes) / "graders.py").read_text() == expected
    assert ("--new-code" in capsys.readouterr().err) is (expected == "old")


def test_what_a_program_wrote_beside_its_code_outlasts_new_code(tmp_path):
    project = fill(take_snapshot(fill(tmp_path, {"graders.py": "", "old.py": ""})), {"results/a.txt": ""})
    (tmp_path / "old.py").unlink()
    take_snapshot(tmp_path)
    assert {path.name for path in project.iterdir()} == {"graders.py", "run.yaml", "results"}


def test_new_code_neither_overwrites_a_programs_file_nor_removes_one_among_the_libraries(tmp_path):
    project = take_snapshot(fill(tmp_path, {"graders.py": ""}))
    fill(project.parent, {"project/notes.txt": "the program's", "libraries/0/lib/cache.bin": "the program's"})
    take_snapshot(tmp_path)
    assert (project.parent / "libraries/0/lib/cache.bin").exists()
    with pytest.raises(UserError, match=r"project/notes\.txt was not written by nrl"):
        take_snapshot(fill(tmp_path, {"notes.txt": "the user's"}))
    assert (project / "notes.txt").read_text() == "the program's"


def test_a_folder_of_the_users_own_code_is_no_run_directory(tmp_path):
    fill(tmp_path, {"graders.py": "", "out/code/libraries/mine.py": ""})
    with pytest.raises(UserError, match="holds files that no run wrote"):
        take_snapshot(tmp_path)
    assert (tmp_path / "out/code/libraries/mine.py").exists()


def test_a_launch_that_was_killed_while_it_listed_its_files_can_be_repeated(tmp_path):
    fill(tmp_path, {"graders.py": "first"})
    with killed_at_rename():
        take_snapshot(tmp_path)
    assert (take_snapshot(tmp_path) / "graders.py").read_text() == "first"


def test_a_sweep_takes_its_snapshots_before_its_first_run_and_outlasts_a_failure(tmp_path, nrl, monkeypatch):
    def attempt(manifest, directory, _):
        fill(tmp_path, {"graders.py": "edited"})
        raise UserError((directory.code / "project/graders.py").read_text())

    monkeypatch.setattr(launch, "_run_attempt", attempt)
    file = write_manifest(fill(tmp_path, {"graders.py": "first"}) / "run.yaml", tiny_run(storage=None))
    code, _, errors = nrl("launch", "-f", file, "--local", "-o", tmp_path / "out", "--set=training.seed=0,1")
    assert code == 1
    assert errors.splitlines() == ["error: tiny-seed-0: first", "error: tiny-seed-1: first"]
    assert not (tmp_path / "out/tiny-seed-1/code/project/out").exists()
