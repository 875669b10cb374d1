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
def shelf(new_directory):
    return new_directory().checkpoints


def begin(shelf, step):
    draft = shelf.begin(step, 1)
    with fs.writing(draft / "__0_0.distcp") as stream:
        stream.write(WEIGHTS)
    return draft


def save(shelf, *steps, **metrics):
    for step in steps:
        shelf.commit(begin(shelf, step), CheckpointManifest(step=step, cursor=10 * step, metrics=metrics, files=FILES))


def saved(shelf):
    return [stored.step for stored in shelf.complete()]


def holding_files(shelf):
    """An object store may go on listing a folder that is empty."""
    return sorted(name for name in fs.names(shelf.path) if fs.size(shelf.path / name / "__0_0.distcp"))


def test_checkpoints_come_newest_first_by_number(shelf):
    assert saved(shelf) == []
    save(shelf, 9, 10, 2)
    assert [(stored.step, stored.manifest.cursor) for stored in shelf.complete()] == [(10, 100), (9, 90), (2, 20)]


@pytest.mark.parametrize("damage", DAMAGE)
def test_one_that_is_not_whole_neither_counts_nor_displaces_a_whole_one(shelf, damage):
    save(shelf, 1, 2)
    DAMAGE[damage](shelf.complete()[0])
    shelf.prune(Checkpoints(keep=1))
    # An object store is filled in place, so there a folder without a manifest is only unfinished.
    unfinished = "no manifest" in damage and not fs.on_disk(shelf.path)
    assert (saved(shelf), shelf.scan().get(2)) == ([1], None if unfinished else damage)
    save(shelf, 2)
    assert saved(shelf) == [2, 1]


def test_only_the_checksum_shows_a_changed_byte(shelf):
    save(shelf, 1)
    assert shelf.complete()[0].damaged_files(FILES) == []
    (shelf.folder(1) / "__0_0.distcp").write_bytes(b"12346")
    (stored,) = shelf.complete()
    assert stored.damaged_files(FILES) == ["__0_0.distcp"]
    (shelf.folder(1) / "__0_0.distcp").unlink()
    assert stored.damaged_files(FILES) == ["__0_0.distcp"]


def test_a_copy_under_another_name_does_not_count(shelf):
    save(shelf, 1)
    for copy in ("step-7", "step-01", "step-1-copy"):
        for name in ("manifest.json", *FILES):
            fs.replace(shelf.path / copy / name, (shelf.folder(1) / name).read_bytes())
    assert (saved(shelf), list(shelf.scan()), shelf.scan()[7]) == ([1], [7, 1], "it holds step 1")


def test_a_newer_format_is_refused_and_not_taken_for_damage(shelf):
    fs.replace(shelf.folder(1) / "manifest.json", b'{"formatVersion": 2}')
    with pytest.raises(UserError, match="upgrade nrl"):
        shelf.complete()


def test_a_save_that_was_cut_short_is_cleared_away_and_a_damaged_one_stays(shelf):
    save(shelf, 1, 2)
    shelf.complete()[0].mark_damaged("a wrong checksum")
    begin(shelf, 3)
    assert saved(shelf) == [1]
    shelf.clear_unfinished()
    assert holding_files(shelf) == ["step-1", "step-2"]


def test_pruning_keeps_the_newest(shelf):
    save(shelf, 1, 2, 3)
    shelf.prune(Checkpoints(keep=2))
    assert holding_files(shelf) == ["step-2", "step-3"]


@pytest.mark.parametrize(("keep_best", "kept"), [(True, [3, 1]), (False, [3])])
def test_the_best_stays_unless_it_is_not_wanted(shelf, keep_best, kept):
    save(shelf, 1, reward=1)
    save(shelf, 2, 3, reward=0)
    shelf.prune(Checkpoints(keep=1, best=Best(), keepBest=keep_best))
    assert saved(shelf) == kept


def test_a_removal_that_was_cut_short_is_finished_later(shelf, monkeypatch):
    save(shelf, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "_remove", lambda *_: None)
        shelf.prune(Checkpoints(keep=1))
    assert (saved(shelf), len(holding_files(shelf))) == ([2], 2)
    shelf.clear_unfinished()
    assert holding_files(shelf) == ["step-2"]


def test_the_best_is_the_newest_of_those_with_the_best_figure(shelf):
    for step, reward in enumerate([0.9, -0.1, 0.9, 0.5], 1):
        save(shelf, step, reward=reward)
    save(shelf, 5)
    whole = shelf.complete()
    assert (best(whole, Best()).step, best(whole, Best(mode="min")).step) == (3, 2)
    assert (best(whole, Best(metric="other")), best(whole, None)) == (None, None)


def test_less_is_better_only_of_a_loss():
    names = ("eval/test/loss", "valueLoss", "reward", "reward/no-loss", "eval/test/accuracy")
    assert [Best(metric=name).sign for name in names] == [-1, -1, 1, 1, 1]
    assert Best(metric="loss", mode="max").sign == 1


def test_pruning_leaves_the_newest_whole_ones_and_the_best(new_directory):
    fates = st.tuples(st.integers(0, 3), st.sampled_from([None, None, None, *DAMAGE]))

    @settings(max_examples=60 if fs.on_disk(new_directory().path) else 10, suppress_health_check=list(HealthCheck))
    @given(st.lists(fates, min_size=1, max_size=6), st.integers(1, 3), st.sampled_from([None, Best()]))
    def check(saves, keep, by):
        shelf = new_directory().checkpoints
        rewards = {}
        for step, (reward, damage) in enumerate(saves, 1):
            save(shelf, step, reward=reward)
            if damage:
                DAMAGE[damage](shelf.complete()[0])
            else:
                rewards[step] = reward
            shelf.prune(Checkpoints(keep=keep, best=by))
        favourite = sorted(rewards, key=rewards.get)[-1:] if by else []
        assert set(saved(shelf)) == {*list(rewards)[-keep:], *favourite}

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


def test_files_that_others_put_among_the_checkpoints_stay(shelf):
    save(shelf, 1, 2)
    for name in THEIRS:
        fs.replace(shelf.path / name, name.encode())
    shelf.complete()[0].mark_damaged("a wrong checksum")
    begin(shelf, 3)
    shelf.clear_unfinished()
    save(shelf, 2, 4)
    shelf.prune(Checkpoints(keep=1))
    assert list(shelf.scan()) == [4]
    assert sorted(fs.sizes(shelf.path)) == sorted([*THEIRS, "step-4/__0_0.distcp", "step-4/manifest.json"])
    assert all(fs.read(shelf.path / name) == name.encode() for name in THEIRS)


def test_a_save_does_not_overwrite_anothers_file(shelf):
    fs.replace(shelf.folder(1) / "__0_0.distcp", b"theirs")
    with pytest.raises(ForeignFileError, match="was not written by nrl"):
        save(shelf, 1)
    shelf.clear_unfinished()
    assert fs.sizes(shelf.path) == {"step-1/__0_0.distcp": len(b"theirs")}


def test_a_checkpoint_that_someone_copied_in_counts_and_is_never_pruned(shelf, new_directory):
    other = new_directory().checkpoints
    save(other, 1)
    for name in fs.sizes(other.folder(1)):
        fs.replace(shelf.folder(1) / name, fs.read(other.folder(1) / name))
    save(shelf, 2)
    shelf.prune(Checkpoints(keep=1))
    assert saved(shelf) == [2, 1]


@pytest.mark.parametrize("then", ["prune", "save"])
def test_another_runs_checkpoint_in_the_place_of_a_removed_one_stays(shelf, new_directory, then):
    other = new_directory().checkpoints
    theirs = b"54321"
    fs.replace((draft := other.begin(1, 1)) / "__0_0.distcp", theirs)
    files = {"__0_0.distcp": StoredFile(size=len(theirs), sha256=hashlib.sha256(theirs).hexdigest())}
    other.commit(draft, CheckpointManifest(step=1, cursor=10, files=files))
    save(shelf, 1, 2)
    fs.remove(shelf.folder(1))
    for name in fs.sizes(other.folder(1)):
        fs.replace(shelf.folder(1) / name, fs.read(other.folder(1) / name))
    if then == "prune":
        shelf.prune(Checkpoints(keep=1))
    else:
        with pytest.raises(ForeignFileError):
            save(shelf, 1)
    assert saved(shelf) == [2, 1]
    assert fs.read(shelf.folder(1) / "__0_0.distcp") == theirs


def test_a_checkpoint_that_was_given_more_metrics_is_still_pruned(shelf):
    save(shelf, 1, 2)
    shelf.complete()[1].add_metrics({"eval/test/reward": 1})
    shelf.prune(Checkpoints(keep=1))
    assert holding_files(shelf) == ["step-2"]


@pytest.mark.parametrize(("wanted", "step"), [("latest", 3), ("best", 1), ("2", 2)])
def test_a_checkpoint_that_is_held_outlasts_pruning_for_a_while(shelf, wanted, step):
    save(shelf, 1, reward=1)
    save(shelf, 2, 3, reward=0)
    assert shelf.hold(wanted, Best()) == step
    save(shelf, 4)
    shelf.prune(Checkpoints(keep=1))
    assert saved(shelf) == [4, step]
    with mock.patch("nrl_api.storage.checkpoints.time", mock.Mock(time=lambda: time.time() + HOLD_SECONDS + 1)):
        shelf.prune(Checkpoints(keep=1))
    assert saved(shelf) == [4]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("new_directory", ["disk", "no-folder-renames"], indirect=True)
def test_a_kill_at_any_change_leaves_a_whole_checkpoint_and_no_damage(new_directory):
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
        shelf = new_directory().checkpoints
        is_finished = False
        save(shelf, 1)
        with suppress(Killed), dying_after(count):
            save(shelf, 2)
            shelf.prune(Checkpoints(keep=1))
            is_finished = True
        assert list(shelf.scan()) == saved(shelf) != []
        shelf.clear_unfinished()
        assert {name.partition("/")[0] for name in fs.sizes(shelf.path)} == {f"step-{n}" for n in saved(shelf)}
        if is_finished:
            break
    assert is_finished
    assert count > 8
