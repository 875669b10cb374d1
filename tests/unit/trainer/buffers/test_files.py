"""Folders, and the stored form of a group."""

import datetime
import errno
import json
import os
import struct
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers import files, rows
from nrl_trainer.buffers.opening import open_buffer
from nrl_trainer.buffers.serialization import decode_group, encode_group
from nrl_trainer.experience import Episode, Group, LengthLimit
from nrl_trainer.samples import Completion, Sample
from tests.support.buffers.locations import VOCABULARY, group, groups
from tests.support.common import spec
from tests.support.killed_writes import killed_at_rename

on_disk = pytest.mark.parametrize("new_location", ["files"], indirect=True)
FORMAT_1 = """{
  "prompt": {
    "where": "rows:7", "content": "question 7", "tokens": [7], "columns": {"answer": 7}, "field": "train", "images": [0]
  },
  "episodes": [{
    "samples": [{
      "prompt": null,
      "reply": {
        "tokens": [1], "logprobs": [-0.5], "cut_off": false, "weight_version": 0, "temperature": 1.0, "own": null
      },
      "images": [0]
    }],
    "text": "a", "messages": null, "reward": 1.0, "parts": {}
  }],
  "images": ["UE5H"], "limit": {"tokens": 9, "whole": false}
}"""


def test_the_format_is_the_documented_one():
    """A new field of these classes changes what is stored, which needs a new version and its words in the manual."""
    episode = Episode((Sample([7], Completion([1], [-0.5]), (b"PNG",)),), "a", reward=1.0)
    written = Group(replace(group(7).prompt, images=(b"PNG",)), [episode], LengthLimit(9))
    assert json.loads(encode_group(written)) == json.loads(FORMAT_1)
    assert decode_group(FORMAT_1) == written


@given(st.lists(st.floats(allow_nan=False)), st.text())
def test_any_float_and_any_text_come_back(floats, text):
    written = Group(group(0).prompt, [Episode((Sample([], Completion([], floats)),), text)])
    episode = decode_group(encode_group(written)).episodes[0]
    assert [struct.pack("d", number) for number in episode.samples[0].completion.logprobs] == [
        struct.pack("d", number) for number in floats
    ]
    assert episode.text == text


def test_columns_that_json_has_no_form_for_become_text():
    columns = {"day": datetime.date(2020, 1, 2), "raw": b"PNG", "array": np.arange(2), "map": {(1, 2): (3,)}}
    written = Group(replace(group(0).prompt, columns=columns), [Episode((), "", reward=np.float32(0.1))])
    read = decode_group(encode_group(written))
    assert read.prompt.columns == {"day": "2020-01-02", "raw": "UE5H", "array": [0, 1], "map": {"(1, 2)": [3]}}
    assert read.rewards == [float(np.float32(0.1))]


def test_memory_needs_no_buffer(tmp_path):
    assert open_buffer(spec(), RunDirectory(tmp_path), "run", None) is None


@pytest.mark.parametrize(("kind", "name"), [("files", "buffer"), ("sql", "buffer.sqlite")])
def test_a_buffer_in_the_run_directory_moves_with_it(tmp_path, kind, name):
    for step, folder in enumerate(["old", "new"]):
        writer = open_buffer(spec(buffer={"kind": kind}), RunDirectory(tmp_path / folder), "run", None)
        writer.begin(VOCABULARY, step)
        writer.put(step + 1, groups(step))
        assert os.listdir(tmp_path / folder) == [name]  # noqa: PTH208
        (tmp_path / folder).rename(tmp_path / "new")
    assert writer.take(0, 2) == groups(0, 1)


@on_disk
@pytest.mark.parametrize("writes", range(4))
def test_a_crash_within_a_step_leaves_no_trace(location, monkeypatch, writes):
    monkeypatch.setattr(files, "PAGE_SIZE", 3)
    writer = location.writer()
    write = fs.replace
    left = iter(range(writes))
    writer.put(1, groups(0, 1))

    def crashing(file, data):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(file, data)

    with monkeypatch.context() as patch:
        patch.setattr(fs, "replace", crashing)
        with pytest.raises(KeyboardInterrupt):
            writer.put(2, groups(9, 9, 9, 9))
    assert location.reader().take(2, 1) is None
    writer = location.writer(1)
    writer.put(2, groups(2))
    writer.put(3, groups(3, 4))
    assert location.reader().take(0, 5) == groups(*range(5))


@on_disk
@pytest.mark.parametrize("rename", [1, 2, 3])
def test_the_next_writer_removes_what_a_killed_one_has_left(location, rename):
    writer = location.writer()
    with killed_at_rename(rename):
        writer.put(1, groups(0, 1))
    location.reader().take(0, 1)
    assert len(list(location.folder.rglob("*.partial"))) == 1
    location.writer()
    assert list(location.folder.rglob("*.partial")) == []


@on_disk
def test_a_take_reads_as_little_from_a_large_buffer(location, monkeypatch):
    monkeypatch.setattr(files, "PAGE_SIZE", 8)
    writer = location.writer()
    reader = location.reader()
    read = fs.read
    touched = []
    for step in range(50):
        writer.put(step + 1, groups(2 * step, 2 * step + 1))
    monkeypatch.setattr(fs, "read", lambda file: touched.append(file.name) or read(file))
    monkeypatch.delattr(fs, "names")
    assert reader.take(82, 2) == groups(82, 83)
    assert touched == ["buffer.json", "10.json", "step-42.jsonl"]


@on_disk
def test_a_folder_of_other_files_is_refused(location):
    location.folder.mkdir(parents=True)
    for name, words in [("notes.txt", "choose another folder"), ("run.yaml", r"did you mean .*/buffer\?")]:
        (location.folder / name).touch()
        for act in (location.reader, location.writer):
            with pytest.raises(UserError, match=f"holds files but no buffer.json; {words}"):
                act()
    with pytest.raises(UserError, match=r"spec\.buffer\.path: cannot use .*Not a directory"):
        location.reader(path=str(location.folder / "notes.txt"))


@on_disk
def test_a_volume_without_hard_links_works(location, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    location.writer()
    assert fs.names(location.folder) == ["buffer.json"]


@on_disk
def test_a_full_volume_is_waited_for_and_then_is_an_outage(location, monkeypatch, impatient):
    writer = location.writer()
    write = fs.replace
    failures = [1]

    def full(file, data):
        if failures:
            failures.pop()
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, data)

    monkeypatch.setattr(fs, "replace", full)
    writer.put(1, groups(0))
    failures += [1] * 100
    with pytest.raises(RetryableError, match="No space left") as caught:
        writer.put(2, groups(1))
    assert caught.value.kind is Cause.STORAGE
    assert location.reader().take(0, 1) == groups(0)
    assert location.reader().take(1, 1) is None


@pytest.mark.slow
@pytest.mark.parametrize("new_location", ["s3"], indirect=True)
def test_wrong_keys_for_a_bucket_are_the_users_to_mend(location, monkeypatch):
    forget_clients = type(location.folder.fs).clear_instance_cache
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
    forget_clients()
    try:
        with pytest.raises(UserError, match="check the bucket") as caught:
            location.reader()
    finally:
        forget_clients()
    assert caught.type is UserError
    assert "not-the-key" not in str(caught.value)


@pytest.mark.parametrize("name", ["steps/step-1.jsonl", "index/0.json"])
def test_a_users_file_under_a_name_that_the_buffer_needs_is_not_overwritten(tmp_path, name):
    store = files.FileStore(tmp_path / "buffer")
    fs.replace(tmp_path / "buffer" / name, b'{"mine": 1}')
    old = Mock(size=0)
    new = Mock(size=1, last_step=1)
    with pytest.raises(UserError, match="was not written by nrl"):
        store.commit(old, new, rows.rows_of(group(0), 1, 0))
    assert (tmp_path / "buffer" / name).read_bytes() == b'{"mine": 1}'
