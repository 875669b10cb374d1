"""`rollouts/` has each completion once, whatever stops the run."""

import json
import random
import shutil
from collections import Counter
from dataclasses import replace

import duckdb
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.storage import fs, rollouts
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory, Superseded
from nrl_trainer.stored_rollouts import files, writer
from nrl_trainer.stored_rollouts.rows import GeneratedRows
from tests.support.stored_rollouts import episode, group, step_rows, store, writer_for


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(tmp_path)


def stored(directory):
    """Counts the rows of each step and split."""
    if not rollouts.list_files(directory.rollouts):
        return Counter()
    table = pandas.read_parquet(directory.rollouts)
    return Counter(zip(table["step"], table["split"], strict=True))


def test_pandas_and_duckdb_read_the_folder_as_it_is(directory):
    messages = [{"role": "assistant", "content": "é\ud800"}]
    failed = episode("no reward")
    left_out = episode("same reward")
    trained = episode("two\nlines", messages=messages)
    scored = [replace(left_out, reward=0), replace(trained, reward=1.5, parts={"math": 1.0}, extra={"why": "x"})]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
    generated = [group(7, [failed, left_out]), group(9, [trained], content=chat)]
    scored_groups = [group(7, scored[:1]), group(9, scored[1:])]
    store(directory, GeneratedRows(3, "train", generated, scored_groups, scored_groups[1:], [0.25]))
    store(directory, step_rows(3, "eval"))

    query = f"SELECT * FROM '{directory.rollouts}/*.parquet' WHERE split = 'train'"
    result = duckdb.sql(query)
    first, second, third = (dict(zip(result.columns, row, strict=True)) for row in result.fetchall())
    assert (first["reward"], first["advantage"], first["parts"]) == (None, None, {})
    assert (second["reward"], second["advantage"], second["completion_index"]) == (0, None, 1)
    assert third == {
        "step": 3,
        "split": "train",
        "source": "train",
        "row_id": 9,
        "group_index": 1,
        "completion_index": 0,
        "prompt": "system: Be brief.\nuser: 2+2?",
        "completion": "two\nlines",
        "messages": json.dumps([{"role": "assistant", "content": "é?"}], ensure_ascii=False),
        "answer": "9",
        "reward": 1.5,
        "parts": {"math": 1.0},
        "advantage": 0.25,
        "length": 2,
        "finish_reason": "stop",
        "weight_version": 0,
        "version_spans": [{"version": 0, "tokens": 2}],
        "extra": '{"why": "x"}',
    }
    assert list(pandas.read_parquet(directory.rollouts)["source"]) == ["train"] * 3 + ["held"] * 4


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["step", "step", "evaluate", "half an evaluation", "save", "crash"]), max_size=14))
def test_any_history_leaves_each_row_once(tmp_path_factory, events):
    directory = RunDirectory(tmp_path_factory.mktemp("run"))
    step = saved_step = 0
    evaluated = []
    current = writer_for(directory, maxStoredSize="1Mi")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_FILE_BYTES", 1500)  # A few steps.
        patch.setattr(writer, "_CPU_SHARE", 1e9 if len(events) % 2 else 1e-9)
        for event in [*events, "save"]:
            if event == "step":
                step += 1
                current.add(step_rows(step))
            if event in ("evaluate", "half an evaluation") and step not in evaluated:
                current.add(step_rows(step, "eval"))
            if event == "evaluate":
                current.flush()
                evaluated.append(step)
            if event == "save":
                current.flush()
                saved_step = step
            if event in ("crash", "half an evaluation"):
                current._thread.shutdown()
                step = saved_step
                evaluated = [number for number in evaluated if number <= step]
                current = writer_for(directory, maxStoredSize="1Mi")
                current.rewind(step, evaluated)
    expected = {(number, "train"): 4 for number in range(1, step + 1)} | {(number, "eval"): 4 for number in evaluated}
    assert stored(directory) == expected


def test_later_steps_go_although_the_rows_of_a_background_evaluation_came_after_them(directory):
    store(directory, step_rows(1), step_rows(2))
    store(directory, replace(step_rows(1), split="eval"))
    assert len(rollouts.list_files(directory.rollouts)) == 2
    writer_for(directory).rewind(1, [1])
    assert stored(directory) == {(1, "train"): 4, (1, "eval"): 4}


def test_small_steps_share_a_file_and_wait_for_their_turn(directory, monkeypatch):
    monkeypatch.setattr(writer, "_CPU_SHARE", 1e-9)
    current = writer_for(directory)
    for step in range(1, 6):
        current.add(step_rows(step))
    current._wait()
    assert list(stored(directory)) == [(1, "train")]
    current.flush()
    assert len(stored(directory)) == 5
    assert len(rollouts.list_files(directory.rollouts)) == 1


def test_the_oldest_files_go_but_none_of_the_users(directory):
    directory.rollouts.mkdir()
    mine = directory.rollouts / "notes.txt"
    mine.write_text("x" * 2**21)
    for first_step in (1, 21):  # The second attempt counts the first one's files too.
        current = writer_for(directory, maxStoredSize="1Mi")
        for step in range(first_step, first_step + 20):
            groups = [group(0, [episode(random.Random(step).randbytes(70_000).hex(), 1)])]
            current.add(GeneratedRows(step, "train", groups, groups))
            current.flush()
            assert sum(file.size for file in rollouts.list_files(directory.rollouts)) <= 2**20
    mine.unlink()
    steps = sorted(step for step, _ in stored(directory))
    assert steps == list(range(steps[0], 41))
    assert 12 <= len(steps) <= 14


def test_a_file_that_was_edited_is_left_alone(directory):
    current = writer_for(directory)
    current.add(step_rows(1))
    current.flush()
    (first,) = rollouts.list_files(directory.rollouts)
    pandas.read_parquet(first.path)[["step"]].to_parquet(first.path)
    edited = first.path.read_bytes()
    current.add(step_rows(2))
    current.flush()
    assert len(rollouts.list_files(directory.rollouts)) == 2
    writer_for(directory).rewind(0, [])
    assert [file.path.read_bytes() for file in rollouts.list_files(directory.rollouts)] == [edited]


def test_a_directory_that_was_restored_without_its_receipts_is_rewound_too(directory):
    directory.write_record(RunRecord(format_version=1, name="a", spec={}, versions={}, fingerprints={}))
    store(directory, step_rows(1), step_rows(2))
    users_file = rollouts.file_path(directory.rollouts, 0)
    pandas.DataFrame({"step": [9]}).to_parquet(users_file)
    shutil.rmtree(directory.path / ".nrl")
    directory.take_over(2)
    assert not directory.owned.owns(users_file)
    users_file.unlink()
    writer_for(directory, 2).rewind(1, [])
    assert stored(directory) == {(1, "train"): 4}


def test_rows_wait_while_the_storage_is_full(directory, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    current = writer_for(directory)
    with monkeypatch.context() as patch:
        patch.setattr(fs, "replace", full)
        patch.setattr(writer, "_MAX_UNWRITTEN_BYTES", 2 * step_rows(1).to_table(current._data).nbytes)
        for step in (1, 2, 3):
            current.add(step_rows(step))
            current.flush()
    current.flush()
    assert stored(directory) == {(2, "train"): 4, (3, "train"): 4}
    assert caplog.text.count("will keep trying: No space") == 1
    assert "The completions of step 1 are not stored" in caplog.text


def test_an_attempt_that_was_given_up_writes_nothing(directory):
    directory.take_over(2)
    with pytest.raises(Superseded):
        store(directory, step_rows(1))
    assert not stored(directory)


def test_the_field_turns_it_off(directory):
    current = writer_for(directory, storeCompletions=False)
    current.add(step_rows(1))
    current.flush()
    assert not directory.rollouts.exists()
