"""Connections to SQLite and to database servers, and what their errors mean. No password leaves this module."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from sqlalchemy import URL, Connection, NullPool, create_engine, exc, make_url

from nrl_api.errors import UserError, one_line
from nrl_api.spec.buffer import Buffer
from nrl_trainer.buffers.store import StoreUnavailable, require_writable_folder
from nrl_trainer.failures import is_outage

LOCK_SECONDS = 10.0
_SQLITE_TRANSIENT_ERRORS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_IOERR", "SQLITE_FULL", "SQLITE_PROTOCOL")
# Without these, a server that vanishes holds the run for as long as TCP likes.
_LIBPQ_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "tcp_user_timeout": "60000",
    "client_encoding": "utf8",
}
# A refused login has no code, and is of the same class as a server that is down.
_LOGIN_REFUSED = re.compile(
    r"authentication failed|no password supplied|does not exist|pg_hba\.conf|permission denied|not permitted"
    r"|access denied|unknown database|certificate|does not support SSL|invalid .* value",
    re.IGNORECASE,
)
_MAY_CREATE = "SELECT coalesce(has_schema_privilege(current_schema(), 'CREATE'), false)"
_MAY_INSERT = "SELECT has_table_privilege(to_regclass(%(table)s), 'INSERT'), current_setting('transaction_read_only')"


class Database(Protocol):
    """A SQL database whose errors are either `StoreUnavailable` or a `UserError`."""

    location: str

    def exists(self) -> bool: ...

    def create(self) -> None: ...

    def require_writable(self, table: str) -> None: ...

    def transaction(self) -> AbstractContextManager[Connection]:
        """Opens a transaction on a connection of its own, so that none is ever stale, or left to close."""


class SqliteDatabase:
    """A SQLite file.

    It has the default journal, since WAL needs memory that writer and readers share, which pods on two nodes lack.
    """

    def __init__(self, file: Path) -> None:
        self.location = str(file)
        self._file = file
        self._engine = create_engine(
            "sqlite://",
            creator=lambda: sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=LOCK_SECONDS),
            poolclass=NullPool,
        )

    def exists(self) -> bool:
        with self._translating_errors():
            if self._file.is_dir():
                raise UserError(f"spec.buffer.path: {self._file} is a folder; name the SQLite file, or use kind: files")
            return self._file.exists()

    def create(self) -> None:
        with self._translating_errors():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.touch()

    def require_writable(self, table: str) -> None:
        require_writable_folder(self._file.parent)  # For the journal too.
        if self.exists() and not os.access(self._file, os.W_OK):
            raise UserError(f"spec.buffer.path: the run's user may not write to {self._file}; choose another file")

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._translating_errors(), self._engine.begin() as connection:
            yield connection

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, exc.DBAPIError) as error:
            cause = error.orig if isinstance(error, exc.DBAPIError) else error
            if is_outage(error) or getattr(cause, "sqlite_errorname", "").startswith(_SQLITE_TRANSIENT_ERRORS):
                raise StoreUnavailable(str(cause)) from None
            hint = "name a SQLite file that the run's user may use, or a new one"
            raise UserError(one_line(f"spec.buffer.path: cannot use {self._file}: {cause}; {hint}")) from None


class ServerDatabase:
    """A database on a server, such as PostgreSQL, named by a URL."""

    def __init__(self, spec: Buffer) -> None:
        self._field = "spec.buffer.url" if spec.url else "spec.buffer.urlVariable"
        url = _parse_url(spec.url or _url_from_variable(spec.url_variable or ""), self._field)
        without_login = URL.create(url.get_backend_name(), host=url.host, port=url.port, database=url.database)
        self.location = without_login.render_as_string()
        self._secrets = _secrets_of(url)
        if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            url = url.set(drivername="postgresql+psycopg", query={**_LIBPQ_DEFAULTS, **url.query})
        try:
            self._engine = create_engine(url, poolclass=NullPool)
        except (ImportError, exc.SQLAlchemyError, ValueError) as error:
            hint = "correct the URL, or add its driver to spec.code.packages"
            raise UserError(f"{self._field}: cannot use {self.location}: {self._redacted(error)}; {hint}") from None

    def exists(self) -> bool:
        return True

    def create(self) -> None:
        """Does nothing, since creating the database is for its owner to do."""

    def require_writable(self, table: str) -> None:
        """Asks PostgreSQL for the user's rights. Other databases have no way to ask, and fail at the first write."""
        if self._engine.dialect.name != "postgresql":
            return
        with self.transaction() as connection:
            may_write, read_only = connection.exec_driver_sql(_MAY_INSERT, {"table": table}).one()
            if may_write is None:  # The table does not exist yet.
                may_write = connection.exec_driver_sql(_MAY_CREATE).scalar()
        if not may_write or read_only == "on":
            raise UserError(f"{self._field}: its user may not create or fill {table} in {self.location}; grant that")

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except exc.DBAPIError as error:
            reason = self._redacted(error.orig)
            broken = error.connection_invalidated or isinstance(error, exc.OperationalError | exc.InterfaceError)
            if broken and not _LOGIN_REFUSED.search(str(error.orig)):
                raise StoreUnavailable(reason) from None
            hint = "check the URL, the password and the user's rights"
            raise UserError(f"{self._field}: cannot use {self.location}: {reason}; {hint}") from None

    def _redacted(self, error: BaseException | None) -> str:
        text = str(error)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return one_line(text, 400)


def _secrets_of(url: URL) -> list[str]:
    """Returns the texts to hide in error messages, longest first, since one may contain another."""
    secrets = [url.password, os.environ.get("PGPASSWORD")]
    for key, values in url.normalized_query.items():
        if re.search("(?i)pass|pwd|secret|token", key):
            secrets += values
    return sorted(filter(None, secrets), key=len, reverse=True)


def _url_from_variable(name: str) -> str:
    text = os.environ.get(name, "").strip()  # A Secret made from a file ends in a line feed.
    if not text:
        raise UserError(
            f"spec.buffer.urlVariable: {name} is not set; fill it from a Secret in spec.env, or with --local export it"
        )
    return text


def _parse_url(text: str, field: str) -> URL:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        url = None
    # After a bare @ in a password, the rest of it would be shown as the host.
    from_password_on = text.partition("://")[2].partition(":")[2]
    if not url or (url.password is not None and from_password_on.count("@") > 1):
        raise UserError(
            f"{field}: that is no URL like postgresql://user@host:5432/database; in a password, write @ as %40"
        )
    if url.get_backend_name() == "sqlite":
        raise UserError(f"{field}: for SQLite, give its file as spec.buffer.path")
    return url
