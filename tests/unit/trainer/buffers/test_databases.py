"""SQLite and PostgreSQL: names, passwords, locks and outages."""

import sqlite3
import threading
import traceback
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import failures
from nrl_trainer.buffers import buffer, databases
from nrl_trainer.buffers.opening import open_buffer
from tests.support.buffers.locations import POSTGRES, VOCABULARY, groups
from tests.support.common import spec

both = pytest.mark.parametrize("new_location", ["sqlite", POSTGRES], indirect=True)
sqlite = pytest.mark.parametrize("new_location", ["sqlite"], indirect=True)
server = pytest.mark.parametrize("new_location", [POSTGRES], indirect=True)
BY_VARIABLE = {"url": None, "urlVariable": "DATABASE_URL"}


def all_that_shows(error):
    return "".join(traceback.format_exception(error)) + failures.describe(error).model_dump_json()


@both
def test_buffers_share_a_database_by_name(location):
    location.writer().put(1, groups(0))
    location.writer(run="second", name="other").put(1, groups(1))
    assert location.reader().take(0, 1) == groups(0)
    assert location.reader(name="other").take(0, 1) == groups(1)
    assert location.reader().identity() != location.reader(name="other").identity()
    assert not location.reader(name="third").exists()

    location.execute("DELETE FROM nrl_buffers WHERE name = 'other'")
    with pytest.raises(UserError, match="has old rows in nrl_episodes"):
        location.writer(run="third", name="other")


@both
def test_a_step_that_fails_halfway_leaves_no_trace(location):
    writer = location.writer()
    location.execute(
        "INSERT INTO nrl_episodes (buffer, step, position, episode, prompt) VALUES ('default', 1, 1, 1, '')"
    )
    with pytest.raises(UserError, match=r"(?i)unique"):
        writer.put(1, groups(0, 1))
    assert location.execute("SELECT size, (SELECT count(*) FROM nrl_episodes) FROM nrl_buffers") == [(0, 1)]


@sqlite
def test_a_take_costs_as_little_in_a_large_database(location):
    writer = location.writer()
    reader = location.reader()
    instructions = []

    @sa.event.listens_for(reader._store._database._engine, "connect")
    def count(connection, _):
        connection.set_progress_handler(lambda: instructions.append(1), 1)

    def cost(cursor):
        instructions.clear()
        assert reader.take(cursor, 2) == groups(cursor, cursor + 1)
        return len(instructions)

    writer.put(1, groups(*range(4)))
    small = cost(1)
    writer.put(2, groups(*range(4, 500)))
    assert 0 < cost(400) < 1.2 * small


@sqlite
def test_a_lock_is_waited_for_and_then_is_an_outage(location, monkeypatch):
    monkeypatch.setattr(databases, "LOCK_SECONDS", 0.01)
    writer = location.writer()
    with closing(sqlite3.connect(location.fields["path"], check_same_thread=False)) as other:
        other.execute("BEGIN EXCLUSIVE")
        threading.Timer(0.05, other.rollback).start()
        writer.put(1, groups(0))
        other.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(buffer, "RETRY_SECONDS", 0)
        with pytest.raises(RetryableError, match="database is locked"):
            writer.put(2, groups(1))
    assert location.execute("PRAGMA journal_mode") == [("delete",)]


@sqlite
def test_what_is_no_sqlite_file_is_refused_and_stays(location):
    file = Path(location.fields["path"])
    file.parent.mkdir()
    file.write_text("my notes\n" * 20)
    for path, words in [(file, "not a database"), (file.parent, "is a folder"), (file / "below", "is no folder")]:
        with pytest.raises(UserError, match=f"spec.buffer.path: .*{words}"):
            location.open(path=str(path)).check(VOCABULARY, writing=True)
    assert file.read_text() == "my notes\n" * 20


def test_sqlite_is_refused_in_an_object_store():
    with pytest.raises(UserError, match="SQLite cannot be in the object store at s3://bucket/run"):
        open_buffer(spec(buffer={"kind": "sql"}), RunDirectory("s3://bucket/run"), "run", "uid")


@server
@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg"])
def test_the_url_may_come_from_a_variable(location, monkeypatch, scheme):
    monkeypatch.delenv("PGPASSWORD")
    monkeypatch.setenv("DATABASE_URL", location.server.url(location.database).replace("postgresql", scheme) + "\n")
    writer = location.writer(**BY_VARIABLE)
    writer.put(1, groups(0))
    assert location.execute("SELECT count(*) FROM nrl_episodes") == [(2,)]
    assert (
        writer.location
        == f"the buffer default in {scheme.split('+')[0]}://127.0.0.1:{location.server.port}/{location.database}"
    )


@server
def test_bad_urls_and_logins_are_the_users_to_mend_and_show_no_password(location, monkeypatch):
    monkeypatch.delenv("PGPASSWORD")
    url = location.server.url
    name = location.database
    hidden = "hunter" + "2"
    for text, words in [
        (url(name, f"nrl:{hidden}"), "password authentication failed"),
        (url(name, "nrl") + f"?password={hidden}", "password authentication failed"),
        (url(name, "nrl"), "no password supplied"),
        (url("absent"), "does not exist"),
        (url(name) + "?sslmode=perhaps", "sslmode"),
        (url(name) + "?colour=red", "colour"),
        (url(name) + "?connect_timeout=soon", "connect_timeout"),
        (url(name, f"nrl:a@{hidden}"), "write @ as %40"),
        (f"postgresql://nrl:{hidden}", "no URL"),
        (f"password={hidden}", "no URL"),
        (url(name).replace("postgresql", "unheard"), "add its driver"),
        (url(name).replace("postgresql", "postgresql+pg8000"), "add its driver"),
        ("sqlite:///file", "give its file as spec.buffer.path"),
        ("", "DATABASE_URL is not set"),
    ]:
        monkeypatch.setenv("DATABASE_URL", text)
        with pytest.raises(UserError, match=f"spec.buffer.urlVariable: .*{words}") as caught:
            location.reader(**BY_VARIABLE)
        assert failures.describe(caught.value).cause in (Cause.BAD_INPUT, Cause.BAD_SETUP)
        assert not any(secret in all_that_shows(caught.value) for secret in (hidden, location.server.password))


@server
def test_a_user_who_may_only_read_is_refused_as_a_writer(location):
    location.execute(f"CREATE ROLE guest LOGIN PASSWORD '{location.server.password}' IN ROLE pg_read_all_data")
    guest = {"url": location.server.url(location.database, "guest")}
    for _ in ("before there are tables", "after"):
        with pytest.raises(UserError, match="may not create or fill nrl_episodes"):
            location.open(name="other", **guest).check(VOCABULARY, writing=True)
        location.writer().put(1, groups(0))
    assert location.reader(**guest).take(0, 1) == groups(0)


@server
def test_a_restart_is_waited_for_and_a_longer_outage_is_tried_again(location, monkeypatch):
    writer = location.writer()
    restart = threading.Timer(0.1, location.server.start)
    location.server.stop()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(buffer, "RETRY_SECONDS", 0)
            with pytest.raises(RetryableError, match="Connection refused") as caught:
                writer.put(1, groups(0))
    finally:
        restart.start()
    writer.put(1, groups(1))
    restart.join()
    assert failures.describe(caught.value).cause is Cause.STORAGE
    assert location.server.password not in all_that_shows(caught.value)
    assert location.reader().take(0, 1) == groups(1)
