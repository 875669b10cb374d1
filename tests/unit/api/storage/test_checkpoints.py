"""Each test runs on a disk, on one that is made to refuse to rename folders, and on the object stores' servers."""

import hashlib
import os
import time
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nrl_api.errors import UserError
from nrl_api.spec.recovery import Best, Checkpoints
from nrl_api.storage import fs
from nrl_api.storage.checkpoints import HOLD_SECONDS, CheckpointStore, best
from nrl_api.storage.ownership import ForeignFileError
from nrl_api.storage.records import CheckpointManifest, StoredFile
from nrl_api.storage.run_directory import RunDirectory
from tests.support.killed_writes import Killed, killed_at_rename

WEIGHTS = b"12345"
FILES = {"__0_0.distcp": StoredFile(size=len(WEIGHTS), sha256=hashlib.sha256(WEIGHTS).hexdigest())}
# What is done to a checkpoint, and what is then said of it.
DAMAGE = {
    "it has no manifest.json": lambda stored: (stored.folder / "manifest.json").unlink(),
    "its manifest.json is not valid": lambda stored: (stored.folder / "manifest.json").write_bytes(b"{\xff"),
    "__0_0.distcp is missing": lambda stored: (stored.folder / "__0_0.distcp").unlink(),
    "__0_0.distcp has 2 bytes instead of 5": lambda stored: (stored.folder / "__0_0.distcp").write_bytes(b"12"),
    "a wrong checksum": lambda stored: stored.mark_damaged("a wrong checksum"),
}


@pytest.fixture
def store(new_directory):
    return new_directory().checkpoints


def begin(store, step):
    path = store.begin(step, 1)
    with fs.writing(path / "__0_0.distcp") as stream:
        stream.write(WEIGHTS)
    return path


def save(store, *steps, **metrics):
    for step in steps:
        store.commit(begin(store, step), CheckpointManifest(step=step, cursor=10 * step, metrics=metrics, files=FILES))


def saved(store):
    return [stored.step for stored in store.complete()]


def holding_files(store):
    """An object store may go on listing a folder that is empty."""
    return sorted(name for name in fs.names(store.path) if fs.size(store.path / name / "__0_0.distcp"))


def test_checkpoints_come_newest_first_by_number(store):
    assert saved(store) == []
    save(store, 9, 10, 2)
    assert [(stored.step, stored.manifest.cursor) for stored in store.complete()] == [(10, 100), (9, 90), (2, 20)]


@pytest.mark.parametrize("damage", DAMAGE)
def test_one_that_is_incomplete_neither_counts_nor_displaces_a_complete_one(store, damage):
    save(store, 1, 2)
    DAMAGE[damage](store.complete()[0])
    store.prune(Checkpoints(keep=1))
    # An object store is filled in place, so there a folder without a manifest is only unfinished.
    unfinished = "no manifest" in damage and not fs.on_disk(store.path)
    assert saved(store) == [1]
    assert store.scan().get(2) == (None if unfinished else damage)
    save(store, 2)
    assert saved(store) == [2, 1]


def test_only_the_checksum_shows_a_changed_byte(store):
    save(store, 1)
    assert store.complete()[0].damaged_files(FILES) == []
    (store.folder(1) / "__0_0.distcp").write_bytes(b"12346")
    (stored,) = store.complete()
    assert stored.damaged_files(FILES) == ["__0_0.distcp"]
    (store.folder(1) / "__0_0.distcp").unlink()
    assert stored.damaged_files(FILES) == ["__0_0.distcp"]


def test_a_copy_under_another_name_does_not_count(store):
    save(store, 1)
    for copy in ("step-7", "step-01", "step-1-copy"):
        for name in ("manifest.json", *FILES):
            fs.replace(store.path / copy / name, (store.folder(1) / name).read_bytes())
    assert saved(store) == [1]
    assert list(store.scan()) == [7, 1]
    assert store.scan()[7] == "it holds step 1"


def test_a_newer_format_is_refused_and_not_taken_for_damage(store):
    fs.replace(store.folder(1) / "manifest.json", b'{"formatVersion": 2}')
    with pytest.raises(UserError, match="upgrade nrl"):
        store.complete()


def test_a_save_that_was_cut_short_is_cleared_away_and_a_damaged_one_stays(store):
    save(store, 1, 2)
    store.complete()[0].mark_damaged("a wrong checksum")
    begin(store, 3)
    assert saved(store) == [1]
    store.clear_unfinished()
    assert holding_files(store) == ["step-1", "step-2"]


def test_a_checkpoint_is_pruned_whole_after_a_kill_while_it_was_marked_as_damaged(tmp_path):
    store = RunDirectory(tmp_path).checkpoints
    save(store, 1)
    with killed_at_rename(2):  # The first is the receipt's.
        store.complete()[0].mark_damaged("a wrong checksum")
    save(store, 2)
    store.prune(Checkpoints(keep=1))
    assert fs.names(store.path) == ["step-2"]


def test_pruning_keeps_the_newest(store):
    save(store, 1, 2, 3)
    store.prune(Checkpoints(keep=2))
    assert holding_files(store) == ["step-2", "step-3"]


@pytest.mark.parametrize(("keep_best", "kept"), [(True, [3, 1]), (False, [3])])
def test_the_best_stays_unless_it_is_not_wanted(store, keep_best, kept):
    save(store, 1, reward=1)
    save(store, 2, 3, reward=0)
    store.prune(Checkpoints(keep=1, best=Best(), keepBest=keep_best))
    assert saved(store) == kept


def test_several_of_the_best_can_stay(store):
    for step, reward in enumerate([3, 1, 2, 2, 0], start=1):
        save(store, step, reward=reward)
    store.prune(Checkpoints(keep=1, best=Best(), bestCount=2))
    assert saved(store) == [5, 4, 1]


def test_a_removal_that_was_cut_short_is_finished_later(store, monkeypatch):
    save(store, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "_remove", lambda *_: None)
        store.prune(Checkpoints(keep=1))
    assert saved(store) == [2]
    assert len(holding_files(store)) == 2
    store.clear_unfinished()
    assert holding_files(store) == ["step-2"]


def test_the_best_is_the_newest_of_those_with_the_best_metric(store):
    for step, reward in enumerate([0.9, -0.1, 0.9, 0.5], 1):
        save(store, step, reward=reward)
    save(store, 5)
    complete = store.complete()
    assert best(complete, Best()).step == 3
    assert best(complete, Best(mode="min")).step == 2
    assert best(complete, Best(metric="other")) is None
    assert best(complete, None) is None


def test_less_is_better_only_of_a_loss():
    names = ("eval/test/loss", "valueLoss", "reward", "reward/no-loss", "eval/test/accuracy")
    assert [Best(metric=name).sign for name in names] == [-1, -1, 1, 1, 1]
    assert Best(metric="loss", mode="max").sign == 1


@pytest.mark.integration
def test_pruning_leaves_the_newest_complete_ones_and_the_best(new_directory):
    fates = st.tuples(st.integers(0, 3), st.sampled_from([None, None, None, *DAMAGE]))

    @settings(max_examples=60 if fs.on_disk(new_directory().path) else 10, suppress_health_check=list(HealthCheck))
    @given(st.lists(fates, min_size=1, max_size=6), st.integers(1, 3), st.sampled_from([None, Best()]))
    def check(saves, keep, by):
        store = new_directory().checkpoints
        rewards = {}
        for step, (reward, damage) in enumerate(saves, 1):
            save(store, step, reward=reward)
            if damage:
                DAMAGE[damage](store.complete()[0])
            else:
                rewards[step] = reward
            store.prune(Checkpoints(keep=keep, best=by))
        best_step = sorted(rewards, key=rewards.get)[-1:] if by else []
        assert set(saved(store)) == {*list(rewards)[-keep:], *best_step}

    check()


THEIRS = [
    "step-1/notes.txt",
    "step-1/manifest.json.bak",
    "step-1/__9_9.distcp",
    "step-2/converted/model.safetensors",
    "step-7/pytorch_model.bin",
    "step-7.1.partial/__0_0.distcp",
    "step-best.partial/file",
]


def test_files_that_others_put_among_the_checkpoints_stay(store):
    save(store, 1, 2)
    for name in THEIRS:
        fs.replace(store.path / name, name.encode())
    store.complete()[0].mark_damaged("a wrong checksum")
    begin(store, 3)
    store.clear_unfinished()
    save(store, 2, 4)
    store.prune(Checkpoints(keep=1))
    assert list(store.scan()) == [4]
    assert sorted(fs.sizes(store.path)) == sorted([*THEIRS, "step-4/__0_0.distcp", "step-4/manifest.json"])
    assert all(fs.read(store.path / name) == name.encode() for name in THEIRS)


def test_a_save_does_not_overwrite_anothers_file(store):
    fs.replace(store.folder(1) / "__0_0.distcp", b"theirs")
    with pytest.raises(ForeignFileError, match="was not written by nrl"):
        save(store, 1)
    store.clear_unfinished()
    assert fs.sizes(store.path) == {"step-1/__0_0.distcp": len(b"theirs")}


def test_a_checkpoint_that_someone_copied_in_counts_and_is_never_pruned(store, new_directory):
    other = new_directory().checkpoints
    save(other, 1)
    for name in fs.sizes(other.folder(1)):
        fs.replace(store.folder(1) / name, fs.read(other.folder(1) / name))
    save(store, 2)
    store.prune(Checkpoints(keep=1))
    assert saved(store) == [2, 1]


@pytest.mark.parametrize("then", ["prune", "save"])
def test_another_runs_checkpoint_in_the_place_of_a_removed_one_stays(store, new_directory, then):
    other = new_directory().checkpoints
    theirs = b"54321"
    path = other.begin(1, 1)
    fs.replace(path / "__0_0.distcp", theirs)
    files = {"__0_0.distcp": StoredFile(size=len(theirs), sha256=hashlib.sha256(theirs).hexdigest())}
    other.commit(path, CheckpointManifest(step=1, cursor=10, files=files))
    save(store, 1, 2)
    fs.remove(store.folder(1))
    for name in fs.sizes(other.folder(1)):
        fs.replace(store.folder(1) / name, fs.read(other.folder(1) / name))
    if then == "prune":
        store.prune(Checkpoints(keep=1))
    else:
        with pytest.raises(ForeignFileError):
            save(store, 1)
    assert saved(store) == [2, 1]
    assert fs.read(store.folder(1) / "__0_0.distcp") == theirs


def test_a_checkpoint_that_was_given_more_metrics_is_still_pruned(store):
    save(store, 1, 2)
    store.complete()[1].add_metrics({"eval/test/reward": 1})
    store.prune(Checkpoints(keep=1))
    assert holding_files(store) == ["step-2"]


@pytest.mark.parametrize(("which", "step"), [("latest", 3), ("best", 1), ("2", 2)])
def test_a_checkpoint_that_is_held_outlasts_pruning_for_a_while(store, which, step):
    save(store, 1, reward=1)
    save(store, 2, 3, reward=0)
    assert store.hold(which, Best()) == step
    save(store, 4)
    store.prune(Checkpoints(keep=1))
    assert saved(store) == [4, step]
    with mock.patch("nrl_api.storage.checkpoints.time", mock.Mock(time=lambda: time.time() + HOLD_SECONDS + 1)):
        store.prune(Checkpoints(keep=1))
    assert saved(store) == [4]


@pytest.mark.parametrize("new_directory", ["disk", "no-folder-renames"], indirect=True)
def test_a_kill_at_any_change_leaves_a_complete_checkpoint_and_no_damage(new_directory):
    def dying_after(count):
        changes = iter(range(count))

        def guarded(real):
            def change(*arguments, **options):
                if next(changes, None) is None:
                    raise Killed
                return real(*arguments, **options)

            return change

        names = ("rename", "replace", "unlink", "rmdir")
        return mock.patch.multiple(os, **{name: guarded(getattr(os, name)) for name in names})

    for count in range(100):
        store = new_directory().checkpoints
        is_finished = False
        save(store, 1)
        with suppress(Killed), dying_after(count):
            save(store, 2)
            store.prune(Checkpoints(keep=1))
            is_finished = True
        assert list(store.scan()) == saved(store) != []
        store.clear_unfinished()
        assert {name.partition("/")[0] for name in fs.sizes(store.path)} == {f"step-{step}" for step in saved(store)}
        if is_finished:
            break
    assert is_finished
    assert count > 8
