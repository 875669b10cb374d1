import json

import pytest

from nrl_api.errors import UserError
from nrl_api.run_directory import RunDirectory, RunRecord

RECORD = RunRecord(format_version=1, name="a", uid="1", spec={}, versions={}, fingerprints={})


@pytest.fixture
def directory(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.write_record(RECORD)
    return directory


def save(directory, *steps):
    for step in steps:
        with directory.new_checkpoint(step, cursor=10 * step) as folder:
            (folder / "weights").write_text("12345")


def saved(directory):
    return [checkpoint.step for checkpoint in directory.checkpoints()]


def test_checkpoints_come_newest_first_by_number(directory):
    save(directory, 9, 10, 2)
    assert saved(directory) == [10, 9, 2]
    assert directory.manifest(9).cursor == 90


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (folder / "manifest.json").write_text("{"),
        lambda folder: (folder / "weights").unlink(),
        lambda folder: (folder / "weights").write_text("12"),
    ],
)
def test_a_checkpoint_that_is_not_whole_neither_counts_nor_displaces_a_whole_one(directory, damage):
    save(directory, 1, 2)
    damage(directory.path / "checkpoints/step-2")
    directory.prune(keep=1)
    assert saved(directory) == [1]
    save(directory, 2)
    assert saved(directory) == [2, 1]


def test_a_failed_save_leaves_nothing(directory):
    with pytest.raises(OSError, match="full"), directory.new_checkpoint(1, 0):
        raise OSError("full")
    assert list((directory.path / "checkpoints").iterdir()) == []


def test_pruning_keeps_the_newest(directory):
    save(directory, 1, 2, 3)
    directory.prune(keep=2)
    assert sorted(path.name for path in (directory.path / "checkpoints").iterdir()) == ["step-2", "step-3"]


def test_rewinding_forgets_later_steps_and_a_torn_line(directory):
    for step in (1, 2, 3):
        directory.add_step(step, {"loss": 0.5}, [{"completion": "a"}])
    with (directory.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    directory.rewind(2)
    directory.add_step(3, {"loss": 0.25}, [])
    assert [(row["step"], row["loss"]) for row in directory.metrics()] == [(1, 0.5), (2, 0.5), (3, 0.25)]


@pytest.mark.parametrize(("name", "uid"), [("a", "2"), ("a", None), ("b", "1")])
def test_it_belongs_to_one_run(directory, name, uid):
    directory.require_owner("a", "1")
    with pytest.raises(UserError, match="belongs to the run a"):
        directory.require_owner(name, uid)


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match=r"no run\.yaml"):
        RunDirectory(tmp_path).require_owner("a", None)


def test_a_newer_format_is_refused_and_not_taken_for_damage(directory):
    save(directory, 1)
    (directory.path / "checkpoints/step-1/manifest.json").write_text(json.dumps({"formatVersion": 2}))
    directory.write_record(RECORD.model_copy(update={"format_version": 2}))
    for read in (directory.checkpoints, directory.record):
        with pytest.raises(UserError, match="upgrade nrl"):
            read()
