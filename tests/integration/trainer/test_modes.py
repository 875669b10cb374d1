"""What the modes without training of their own must refuse, or keep to."""

import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.redaction.secret_names import without_secrets
from nrl_api.storage.records import FORMAT_VERSION, AttemptStart, RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver.evaluation import even_chunks
from nrl_trainer.experience import LengthLimit
from nrl_trainer.metrics.writer import MetricsWriter
from nrl_trainer.resuming import resume_points, run_record
from tests.integration.trainer.test_learner import experience
from tests.support.buffers.locations import group
from tests.support.common import spec, write_rows
from tests.support.monitors.attempts import job_config
from tests.support.plugin.stored_runs import write_checkpoint
from tests.support.trainer.checking import checked_inputs, refused

MODEL = {"model": {"name": "model"}}
ROWS = {"path": "sums.jsonl"}
FILES = {"buffer": {"kind": "files", "path": "replies"}}
GENERATE = MODEL | FILES | {"mode": "generate", "data": {"train": ROWS}}
EVALUATE = MODEL | {"mode": "evaluate", "data": {"train": None, "eval": [ROWS]}}
LEARN = MODEL | FILES | {"mode": "learn", "data": None, "rewards": None, "rollout": None}


@pytest.fixture(autouse=True)
def folder(project, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(project, tmp_path / "project"))
    return folder


def with_results(path, wanted, fingerprints, **more):
    known = {"spec": without_secrets(wanted.document()), "versions": {}, "fingerprints": fingerprints}
    directory = RunDirectory(path)
    directory.take_over(1)
    directory.write_record(RunRecord(format_version=FORMAT_VERSION, name="demo", uid="u1", **known, **more))
    directory.write_evaluations([{"step": 0}])
    return directory


@pytest.mark.parametrize(
    ("base", "allowed", "forbidden", "name"),
    [
        (GENERATE, {"training": {"steps": 500}}, {"data": {"train": ROWS, "systemPrompt": "a"}}, "spec.data"),
        (EVALUATE, {"retries": {"application": 9}}, {"rewards": [{"name": "exact"}]}, "spec.rewards"),
    ],
)
def test_results_are_not_mixed_with_those_of_other_work(folder, tmp_path, base, allowed, forbidden, name):
    first = checked_inputs(run := tmp_path / "run", **base)
    with_results(run, first.spec, first.fingerprints)
    assert checked_inputs(run, **base | allowed).fingerprints == first.fingerprints
    assert name in refused(run, **base | forbidden).message
    assert "spec.mode changed" in refused(run, **MODEL).message
    write_rows(folder / "sums.jsonl", [{"question": "1+2?", "answer": "3"}])
    assert "the rows of spec.data" in refused(run, **base).message
    (folder / "model/tokenizer_notes").write_text("changed")
    assert "the files of spec.model" in refused(run, **base).message


def test_an_evaluation_keeps_its_other_results_when_a_user_removes_a_line(tmp_path):
    assigned = job_config(tmp_path / "run", None, attempt=2)
    directory = with_results(tmp_path / "run", spec(**EVALUATE), {})
    directory.write_evaluations([{"step": 1}, {"step": 2}, {"step": 3}])
    directory.evaluations_file.write_text('{"step": 1}\n{"step": 3}\n')
    run_record.claim_directory(directory, assigned, {})
    MetricsWriter(directory, 2, [], directory.evaluations()).add_evaluation(2, {})
    assert directory.evaluations() == [{"step": 1}, {"step": 3}, {"step": 2}]
    assert len(directory.evaluations_file.read_text().splitlines()) == 3


def test_a_restart_keeps_to_the_checkpoint_that_its_results_came_from(tmp_path):
    other = with_results(tmp_path / "other", spec(), {})
    wanted = spec(**GENERATE, resumeFrom={"path": str(other.path)})
    for step in (1, 2):
        write_checkpoint(other, step, {"weights": b"numbers"})
    history = [AttemptStart(attempt=1, step=0, source=str(other.checkpoints.folder(1)))]
    directories = RunDirectory(tmp_path / "new"), with_results(tmp_path / "old", wanted, {}, history=history)
    assert [next(resume_points.candidates(run_directory, wanted)).stored.step for run_directory in directories] == [
        2,
        1,
    ]


def test_lone_replies_are_refused_by_an_advantage_that_compares(tmp_path):
    writer = checked_inputs(tmp_path / "writer", **GENERATE)
    writer.buffer.begin(writer.model.vocabulary_digest, 0)
    writer.buffer.put(1, [alone := replace(group(0), episodes=group(0).episodes[:1], limit=LengthLimit(9, whole=True))])
    assert "the buffer has only one to each" in refused(**LEARN, algorithm={"name": "dr-grpo"}).message
    assert checked_inputs(**LEARN, algorithm={"name": "reinforce++"}).buffer.take(0, 1) == [alone]


def test_a_reader_charges_for_length_by_the_writers_limit(world, model):
    learner = world.trainer(model("llama"), algorithm={"name": "dapo"}).learner

    def penalty(limit):
        groups = [replace(group, limit=limit) for group in experience(0)]
        return learner.train(groups, [], TrainState()).metrics["overlongPenalty"]

    assert penalty(LengthLimit(4096)) == 0 < penalty(LengthLimit(2))


@given(st.integers(1, 5000), st.integers(1, 1024))
def test_no_part_of_an_evaluation_is_much_smaller_than_another(count, most):
    parts = list(even_chunks(count, most))
    sizes = [end - start for start, end in parts]
    assert [row for start, end in parts for row in range(start, end)] == list(range(count))
    assert max(sizes) <= min(most, min(sizes) + 1)
