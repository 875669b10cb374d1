import uuid

import pytest

from nrl_trainer.buffers import buffer
from tests.support.buffers.locations import POSTGRES, BufferLocation
from tests.support.fixtures.stores import STORES
from tests.support.postgres import postgres_server


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["files", "sqlite", POSTGRES, *(pytest.param(name, marks=pytest.mark.slow) for name in STORES)])
def new_location(request, tmp_path, monkeypatch):
    def make():
        name = uuid.uuid4().hex
        if request.param == "postgres":
            server = request.getfixturevalue("postgres")
            database = server.new_database()
            monkeypatch.setenv("PGPASSWORD", server.password)
            return BufferLocation({"kind": "sql", "url": server.url(database, "nrl")}, tmp_path, server, database)
        if request.param in STORES:
            return BufferLocation(
                {"kind": "files", "path": f"{request.getfixturevalue(request.param).uri}/{name}"}, tmp_path
            )
        kind = "files" if request.param == "files" else "sql"
        return BufferLocation({"kind": kind, "path": str(tmp_path / "a folder?#%41" / name)}, tmp_path)

    return make


@pytest.fixture
def location(new_location):
    return new_location()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(buffer, "RETRY_SECONDS", 0.15)
