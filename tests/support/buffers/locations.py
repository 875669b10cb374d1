"""Buffers and groups for tests."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers.opening import open_buffer
from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.samples import Completion, Sample
from tests.support.common import spec
from tests.support.postgres import Postgres

POSTGRES = pytest.param("postgres", marks=pytest.mark.integration)
VOCABULARY = "the digest of a tokenizer"


@dataclass
class BufferLocation:
    """One buffer, as several runs name it."""

    fields: dict
    home: Path
    server: Postgres | None = None
    database: str | None = None

    def open(self, run="writer", local=False, **changes):
        run_spec = spec(buffer=self.fields | changes)
        return open_buffer(run_spec, RunDirectory(self.home / run), run, None if local else f"uid-of-{run}")

    def writer(self, step=0, run="writer", **changes):
        buffer = self.open(run, **changes)
        buffer.begin(VOCABULARY, step)
        return buffer

    def reader(self, **changes):
        buffer = self.open("reader", **changes)
        buffer.check(VOCABULARY, writing=False)
        return buffer

    @property
    def folder(self):
        return fs.to_path(self.fields["path"]) if self.fields["kind"] == "files" else None

    def execute(self, statement):
        if self.server:
            return self.server.execute(statement, self.database)
        with closing(sqlite3.connect(self.fields["path"], isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    def set_header(self, key, value):
        if self.folder:
            file = self.folder / "buffer.json"
            fs.replace(file, json.dumps(json.loads(fs.read(file)) | {key: value}).encode())
        else:
            self.execute(f"UPDATE nrl_buffers SET {key} = {value!r}")


def group(number):
    episodes = [
        Episode((Sample([number], Completion([index, 1], [-0.5, -0.1])),), f"reply {index}", reward=index / 2)
        for index in range(2)
    ]
    return Group(Prompt(f"rows:{number}", f"question {number}", [number], {"answer": number}), episodes)


def groups(*numbers):
    return list(map(group, numbers))
