"""Searching what the trainer has stored, on a disk and in object stores."""

import pytest

from nrl_api.errors import UserError
from nrl_api.storage import rollouts
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer import rollout_search
from nrl_operator.transfer.rollout_search import RolloutFilter, search
from nrl_trainer.stored_rollouts.rows import GeneratedRows
from tests.support.stored_rollouts import episode, group, step_rows, store

QUOTED = 'it\'s "100%"\n_;--'


def fill(directory):
    store(directory, step_rows(1), step_rows(2), step_rows(2, "eval"))
    failed = group(5, [episode("last", messages=[{"role": "tool", "content": QUOTED}])])
    store(directory, step_rows(3), GeneratedRows(4, "train", [failed], []))
    return directory.rollouts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(RunDirectory(tmp_path_factory.mktemp("search") / "step=7[a]*"))  # It is no pattern and no partition.


@pytest.mark.parametrize(
    ("wanted", "expected", "has_more"),
    [
        ({"limit": 3}, ["last", "train 3-0-0", "train 3-0-1"], True),
        ({"order": "best", "limit": 2}, ["train 3-1-1", "train 3-1-0"], True),
        ({"order": "worst", "limit": 2}, ["train 1-0-0", "train 1-0-1"], True),
        ({"order": "worst", "split": "eval", "limit": 1}, ["eval 2-0-0"], True),
        ({"source": "held", "row_id": 1}, ["eval 2-1-0", "eval 2-1-1"], False),
        ({"split": "train", "row_id": 0, "text": "-0-1"}, ["train 3-0-1", "train 2-0-1", "train 1-0-1"], False),
        ({"step": 1, "text": "question 1", "limit": 2}, ["train 1-1-0", "train 1-1-1"], False),
        ({"text": QUOTED}, ["last"], False),
    ],
)
def test_each_filter_and_order(folder, wanted, expected, has_more):
    found = search(folder, RolloutFilter(**wanted))
    assert [row["completion"] for row in found.rows] == expected
    assert found.has_more == has_more


def test_finding_nothing_says_what_there_is(folder, tmp_path):
    found = search(folder, RolloutFilter(text="%%"))
    assert (found.rows, found.steps, found.sources) == ([], (1, 4), ["held", "train"])
    assert search(tmp_path / "missing", RolloutFilter()).steps is None


def test_a_response_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(rollout_search, "_MAX_CHARACTERS", 200)
    found = search(folder, RolloutFilter(limit=100))
    assert 0 < len(found.rows) < 17
    assert found.has_more


def test_a_damaged_file_is_named(tmp_path):
    folder = fill(RunDirectory(tmp_path))
    rollouts.file_path(folder, 2).write_bytes(b"not Parquet at all")
    with pytest.raises(UserError, match=r"cannot search .*part-000002\.parquet"):
        search(folder, RolloutFilter())


def test_any_storage_gives_the_same_rows(new_directory, folder):
    wanted = RolloutFilter(order="worst", text="-1-", limit=100)
    found = search(fill(new_directory()), wanted)
    assert len(found.rows) == 8
    assert found == search(folder, wanted)
