"""A real PostgreSQL server on loopback, with a password of its own."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

from e2e.cluster import tools
from e2e.cluster.shell import TOOLS, until

_PROGRAMS = TOOLS / "postgresql" / "bin"


class Postgres:
    def __init__(self, home):
        self._home = home
        self._process = None
        self.password = secrets.token_hex(12)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._how = {"cwd": home, "stdin": subprocess.DEVNULL}
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(home, "nobody")
            self._how |= {"user": "nobody", "group": 65534, "extra_groups": []}
        (home / "password").write_text(self.password)
        (home / "password").chmod(0o644)
        options = ("--username=nrl", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--locale=C")
        quick = "--set=scram_iterations=1"  # Tests log in hundreds of times.
        subprocess.run([_PROGRAMS / "initdb", *options, quick, "--encoding=UTF8", "data"], check=True, **self._how)

    def url(self, database, login=None):
        return f"postgresql://{login or f'nrl:{self.password}'}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"d{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return name

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        settings = ("listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", "fsync=off")
        command = [_PROGRAMS / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        self._process = subprocess.Popen(command, **self._how)
        until("PostgreSQL to answer", self._answers, 60, every=0.05)

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL ended"
        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return None


@contextmanager
def postgres_server():
    tools.from_conda("postgresql", ["postgresql=18"])
    with tempfile.TemporaryDirectory(prefix="nrl-postgres-", dir="/tmp") as home:
        server = Postgres(Path(home))
        try:
            server.start()
            yield server
        finally:
            server.stop()
