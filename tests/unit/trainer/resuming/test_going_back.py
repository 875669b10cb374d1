"""`spec.resume.rewind`, and the holds that keep a checkpoint for another run."""

import shutil

import pytest

from nrl_api.errors import UserError
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.recovery import Best, Checkpoints
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.resuming import resume_points, run_record
from tests.support.common import spec
from tests.support.plugin.stored_runs import export, write_checkpoint


def back_to(step, count=1):
    return spec(resume={"rewind": {"step": step, "count": count}})


def begin_attempt(directory, run_spec):
    config = TrainingJobConfig(
        name="run",
        attempt=directory.next_attempt(),
        spec=run_spec,
        run_directory=str(directory.path),
        channel="",
        door="",
    )
    run_record.record_start(directory, run_record.claim_directory(directory, config, {}), config, 0, None)


def first_step(directory, run_spec):
    return next(resume_points.candidates(directory, run_spec)).step


def saved_steps(directory):
    return list(directory.checkpoints.scan())


@pytest.fixture
def directory(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    begin_attempt(directory, spec())
    for step in (0, 2, 4, 6):
        write_checkpoint(directory, step, {"__0_0.distcp": bytes([step])})
    return directory


def test_a_rewind_is_carried_out_once_even_if_the_manifest_comes_back_to_it(directory):
    assert first_step(directory, back_to(2)) == 2
    begin_attempt(directory, back_to(2))
    assert first_step(directory, back_to(2)) == 6
    begin_attempt(directory, spec())
    assert first_step(directory, back_to(2)) == 6
    assert first_step(directory, back_to(2, count=2)) == 2
    assert [start.changes for start in directory.record().history] == [{}, {}, {}]


def test_a_new_run_with_an_old_manifest_has_nothing_to_go_back_from(tmp_path):
    directory = RunDirectory(tmp_path)
    assert list(resume_points.candidates(directory, back_to(2))) == []
    begin_attempt(directory, back_to(2))
    assert resume_points.pending_rewind(directory, back_to(2)) is None


def test_no_other_checkpoint_takes_the_place_of_a_missing_or_damaged_one(directory):
    with pytest.raises(UserError, match="no complete checkpoint of step 3; choose step 6, 4, 2 or 0"):
        first_step(directory, back_to(3))
    candidates = resume_points.candidates(directory, back_to(2))
    next(candidates)
    with pytest.raises(UserError, match="step 2 is damaged"):
        next(candidates)
    assert saved_steps(directory) == [6, 4, 2, 0]


def test_going_back_removes_only_nrls_own_files_and_withdraws_the_model(directory):
    export(directory, {"config.json": b"{}"})
    notes = directory.checkpoints.folder(6) / "notes.txt"
    notes.write_text("mine")
    directory.checkpoints.complete()[1].mark_damaged("a flipped bit")
    directory.discard_after(0)
    assert saved_steps(directory) == [0]
    assert notes.read_text() == "mine"
    assert directory.exported_step() is None
    assert not directory.model.exists()


def test_a_later_checkpoint_that_was_copied_in_stops_it_before_anything_goes(directory, tmp_path):
    other = RunDirectory(tmp_path / "other")
    write_checkpoint(other, 3, {"__0_0.distcp": b"theirs"})
    shutil.copytree(other.checkpoints.folder(3), directory.checkpoints.folder(3))
    with pytest.raises(UserError, match="step-3 was not written by nrl"):
        directory.discard_after(2)
    assert saved_steps(directory) == [6, 4, 3, 2, 0]


def test_another_runs_hold_outlasts_a_downloads_and_ends_when_it_lets_go(directory):
    store = directory.checkpoints
    policy = Checkpoints(keep=1, keepBest=False)
    store.hold("2", Best(), "heir", 3600)
    store.hold("2", Best(), seconds=-1)
    store.prune(policy)
    assert saved_steps(directory) == [6, 2]
    store.release("heir")
    store.prune(policy)
    assert saved_steps(directory) == [6]


def test_another_runs_hold_stops_it_before_anything_goes_and_a_downloads_does_not(directory):
    directory.checkpoints.hold("4", Best(), "heir")
    directory.checkpoints.hold("6", Best())
    with pytest.raises(UserError, match=r"about to read .*step-4"):
        directory.discard_after(2)
    assert saved_steps(directory) == [6, 4, 2, 0]
    directory.checkpoints.release("heir")
    directory.discard_after(2)
    assert saved_steps(directory) == [2, 0]
