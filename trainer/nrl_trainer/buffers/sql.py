"""Stores buffers in two tables, which any number of them share by name."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import LONGTEXT

from nrl_api.errors import UserError
from nrl_trainer.buffers.databases import Database
from nrl_trainer.buffers.rows import EpisodeRow
from nrl_trainer.buffers.store import BufferHeader, StoreUnavailable, parse_header

_TEXT = sa.Text().with_variant(LONGTEXT(), "mysql", "mariadb")  # Their TEXT ends at 64 KB.
_SCHEMA = sa.MetaData()
_BUFFERS = sa.Table(
    "nrl_buffers",
    _SCHEMA,
    sa.Column("name", sa.String(63), primary_key=True),
    sa.Column("format_version", sa.Integer, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("vocabulary", sa.Text, nullable=False),
    sa.Column("writer", sa.Text, nullable=False),
    sa.Column("writer_name", sa.Text, nullable=False),
    sa.Column("last_step", sa.BigInteger, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("finished", sa.Boolean, nullable=False),
)
_EPISODES = sa.Table(
    "nrl_episodes",
    _SCHEMA,
    sa.Column("buffer", sa.String(63), primary_key=True),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("episode", sa.Integer, primary_key=True),
    sa.Column("prompt", _TEXT, nullable=False),
    sa.Column("text", _TEXT),
    sa.Column("reward", sa.Double),
    sa.Column("data", _TEXT),
)


class SqlStore:
    """A `BufferStore` whose header is a row of `nrl_buffers`, and whose rows are in `nrl_episodes`."""

    def __init__(self, database: Database, name: str) -> None:
        self.location = f"the buffer {name} in {database.location}"
        self._database = database
        self._name = name

    def header(self) -> BufferHeader | None:
        if not self._database.exists():
            return None
        # By "*", so that a later format with other columns still shows its version.
        query = sa.select(sa.text("*")).select_from(_BUFFERS).where(_BUFFERS.c.name == self._name)
        with self._database.transaction() as connection:
            has_table = sa.inspect(connection).has_table(_BUFFERS.name)
            row = connection.execute(query).mappings().first() if has_table else None
        return parse_header(dict(row), self.location) if row else None

    def require_writable(self) -> None:
        self._database.require_writable(_EPISODES.name)

    def create(self, header: BufferHeader) -> None:
        """Creates the tables and the header. Runs that start together all try each, and all but one may fail."""
        self._database.create()
        for table in (_EPISODES, _BUFFERS):
            try:
                with self._database.transaction() as connection:
                    table.create(connection, checkfirst=True)
            except UserError:
                with self._database.transaction() as connection:
                    if not sa.inspect(connection).has_table(table.name):
                        raise
        try:
            with self._database.transaction() as connection:
                connection.execute(_BUFFERS.insert().values(name=self._name, **header.model_dump()))
                # Left by someone who removed only the buffer's own row.
                if connection.execute(sa.select(_EPISODES.c.step).filter_by(buffer=self._name).limit(1)).first():
                    raise UserError(f"spec.buffer.name: {self.location} has old rows in nrl_episodes; delete them too")
        except UserError:
            if not self.header():
                raise

    def commit(self, old: BufferHeader, new: BufferHeader, rows: Sequence[EpisodeRow] = ()) -> None:
        update_if_unchanged = _BUFFERS.update().filter_by(name=self._name, id=old.id, last_step=old.last_step)
        with self._database.transaction() as connection:
            if not connection.execute(update_if_unchanged.values(new.model_dump())).rowcount:
                raise StoreUnavailable("another process is writing to it")
            if rows:
                connection.execute(_EPISODES.insert(), [{"buffer": self._name, **row} for row in rows])

    def read(self, positions: range) -> dict[int, str]:
        position = _EPISODES.c.position
        query = sa.select(position, _EPISODES.c.data).filter_by(buffer=self._name, episode=0)
        with self._database.transaction() as connection:
            rows = connection.execute(query.where(position.between(positions.start, positions.stop - 1)))
            return {row.position: row.data for row in rows}
