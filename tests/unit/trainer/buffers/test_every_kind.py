"""What holds for files, SQLite and PostgreSQL alike."""

import json
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from e2e.cluster.shell import until
from nrl_api.errors import UserError
from nrl_api.storage import fs
from nrl_trainer.buffers import files
from nrl_trainer.buffers.store import StoreUnavailable
from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.samples import Completion, Sample
from tests.support.buffers.locations import VOCABULARY, group, groups

ODD_TEXT = "a\x00b \ud800 \u2028\r\n 😀 '); DROP TABLE nrl_episodes; -- %s :name \\u0000"
ODD_FLOATS = [-0.0, 5e-324, -0.1 - 0.2, float("-inf"), float("nan"), struct.unpack("f", b"\x01\x02\x03\xbf")[0]]


def test_groups_come_back_exactly(location):
    images = (bytes(range(256)), b"")
    columns = {"big": 2**80, "one": 1, "1.0": 1.0, "yes": True, ODD_TEXT: [None, {"deep": ODD_TEXT}]}
    prompt = Prompt(ODD_TEXT, [{"role": "user", "content": ODD_TEXT}], [1, 2], columns, "mixture[1]", images)
    completion = Completion([3] * 6, ODD_FLOATS, True, 7, 0.7, [True, False] * 3)
    samples = (Sample([1, 2], completion, images), Sample([9], Completion([], []), (b"other", images[0])))
    talk = Episode(samples, ODD_TEXT, [{"role": "tool", "content": ""}], -0.0, {"length": 1 / 3})
    written = [Group(prompt, [talk, Episode((), ""), replace(talk, reward=float("inf"))]), Group(prompt, [])]
    location.writer().put(1, written)
    # Unlike ==, repr tells -0.0 from 0.0, 1 from 1.0 and a list from a tuple.
    assert repr(list(map(astuple, location.reader().take(0, 2)))) == repr(list(map(astuple, written)))


def test_a_reader_waits_for_the_writer_and_wraps_around_after_its_end(location):
    reader = location.reader()
    assert reader.exists() is False
    assert reader.identity() is None
    assert reader.size() is None
    assert reader.take(0, 1) is None
    writer = location.writer()
    writer.put(1, groups(0, 1))
    assert reader.exists() is True
    assert reader.size() is None
    assert reader.take(0, 3) is None
    writer.put(2, groups(2))
    assert reader.take(1, 2) == groups(1, 2)
    assert reader.take(2, 2) is None
    writer.finish()
    assert reader.size() == 3
    assert reader.take(2, 8) == groups(2, 0, 1, 2, 0, 1, 2, 0)
    assert location.reader().take(3001, 1) == groups(1)


@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 7), st.booleans()), min_size=3, max_size=5), st.data())
def test_steps_of_any_size_are_read_in_the_order_of_writing(new_location, monkeypatch, steps, data):
    monkeypatch.setattr(files, "PAGE_SIZE", 3)
    location = new_location()
    step = 1
    size = 1
    writer = location.writer()
    writer.put(step, groups(0))
    for gap, count, crashes in steps:
        step += gap
        writer.put(step, groups(*range(size, size + count)))
        size += count
        if crashes:
            writer = location.writer(step - 1)
            writer.put(step, groups(99))
    writer.finish()
    cursor = data.draw(st.integers(0, 40))
    count = data.draw(st.integers(1, 2 * size))
    assert location.reader().take(cursor, count) == groups(*(index % size for index in range(cursor, cursor + count)))


def test_a_write_whose_response_was_lost_counts_once(location, monkeypatch):
    writer = location.writer()
    commit = writer._store.commit

    def unanswered(*arguments):
        commit(*arguments)
        monkeypatch.setattr(writer._store, "commit", commit)
        raise StoreUnavailable("the connection broke")

    monkeypatch.setattr(writer._store, "commit", unanswered)
    writer.put(1, groups(0, 1))
    writer.finish()
    assert location.reader().size() == 2


def test_reopening_is_noticed_only_by_a_reader_that_had_wrapped_around(location):
    writer = location.writer()
    reader = location.reader()
    writer.put(1, groups(0, 1))
    writer.finish()
    assert reader.take(1, 2) == groups(1, 0)
    at_the_end = reader.identity(2)
    past_it = reader.identity(3)
    writer = location.writer(1)
    assert location.reader().size() is None
    assert location.reader().identity(3) == past_it

    writer.put(2, groups(2, 3))
    assert reader.take(3, 2) == groups(1, 0)
    assert reader.size() == 2
    assert reader.identity(3) == past_it
    resumed = location.reader()
    assert resumed.identity(2) == at_the_end
    assert resumed.take(2, 2) == groups(2, 3)
    assert resumed.identity(3) != past_it


def test_another_run_tokenizer_or_format_is_refused(location):
    early = location.open("reader")
    early.check("other words", writing=False)
    location.writer().put(1, groups(0))
    for act in (lambda: location.open("second").check(VOCABULARY, writing=True), lambda: location.writer(run="second")):
        with pytest.raises(UserError, match=r"belongs to the run writer \(uid-of-writer\)"):
            act()
    for act in (lambda: early.take(0, 1), lambda: location.open().begin("other words", 1)):
        with pytest.raises(UserError, match="another tokenizer"):
            act()

    reader = location.reader()
    location.set_header("id", "another")
    assert location.reader().identity() == "another"
    with pytest.raises(UserError, match="removed or replaced"):
        reader.take(0, 1)
    location.set_header("format_version", 2)
    with pytest.raises(UserError, match=r"has format 2.*upgrade nrl"):
        location.reader()


def test_of_runs_that_begin_together_one_writes(location):
    start = threading.Barrier(4)

    def begin(buffer):
        start.wait()
        try:
            return buffer.begin(VOCABULARY, 0)
        except UserError as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(begin, [location.open(f"run-{number}") for number in range(4)]))
    errors = list(filter(None, outcomes))
    assert len(errors) == 3
    assert all(f"belongs to the run run-{outcomes.index(None)}" in error for error in errors), outcomes


def test_a_reader_beside_the_writer_sees_complete_steps(location):
    def write():
        writer = location.writer()
        for step in range(6):
            writer.put(step + 1, groups(*range(5 * step, 5 * step + 5)))

    reader = location.reader()
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        taken = [
            until("groups", lambda index=index: reader.take(index, 3), 60, every=0.01) for index in range(0, 30, 3)
        ]
        writing.result()
    assert [taken_group for batch in taken for taken_group in batch] == groups(*range(30))


def test_a_buffer_that_ended_empty_is_an_error(location):
    location.writer().finish()
    with pytest.raises(UserError, match=r"the run writer left .* empty"):
        location.reader().take(0, 1)


def test_a_new_local_run_in_an_old_folder_does_not_lose_its_steps(location):
    location.writer(local=True).put(1, groups(0))
    with pytest.raises(UserError, match="filled by an earlier run"):
        location.open(local=True).check(VOCABULARY, writing=True)


def test_a_check_leaves_nothing_behind(location):
    location.open().check(VOCABULARY, writing=True)
    assert not location.reader().exists()
    assert list(location.home.iterdir()) == []
    if location.server:
        assert location.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def test_users_can_read_the_plain_columns(location):
    odd = Group(replace(group(0).prompt, content=[{"content": "é"}]), [Episode((), "a\x00b", reward=float("nan"))])
    location.writer(4).put(5, [group(7), odd])
    names = ["step", "position", "episode", "prompt", "text", "reward"]
    if location.folder:
        lines = fs.read(location.folder / "steps/step-5.jsonl").splitlines()
        rows = [tuple(json.loads(line)[name] for name in names) for line in lines]
    else:
        rows = location.execute(f"SELECT {', '.join(names)} FROM nrl_episodes ORDER BY position, episode")
    assert rows == [
        (5, 0, 0, "question 7", "reply 0", 0),
        (5, 0, 1, "question 7", "reply 1", 0.5),
        (5, 1, 0, '[{"content": "é"}]', "a\ufffdb", None),
    ]


def test_a_lost_or_damaged_step_is_named(location, impatient):
    writer = location.writer()
    for step in (1, 2, 3):
        writer.put(step, groups(step))
    if location.folder:
        fs.remove(location.folder / "steps/step-1.jsonl")
        fs.replace(location.folder / "steps/step-2.jsonl", b'{"step": 2, "posi')
    else:
        location.execute("DELETE FROM nrl_episodes WHERE step = 1")
        location.execute("UPDATE nrl_episodes SET data = '{}' WHERE step = 2")
    for cursor, words in enumerate([r"has lost .*(step-1|position 0)", r"(step-2|position 1).* is damaged"]):
        with pytest.raises(UserError, match=words) as caught:
            location.reader().take(cursor, 1)
        assert caught.type is UserError
    assert location.reader().take(2, 1) == groups(3)


def test_a_reader_can_name_what_it_has_read_while_the_store_is_unavailable(location, impatient, monkeypatch):
    """Or it could save no checkpoint."""

    def unavailable():
        raise StoreUnavailable("down")

    writer = location.writer()
    reader = location.reader()
    writer.put(1, groups(0, 1))
    assert reader.take(0, 2) == groups(0, 1)
    monkeypatch.setattr(reader._store, "header", unavailable)
    assert reader.identity(2) == writer.identity()
