"""Takes a server's code over its first connection, starts the server, and passes all connections on to it.

So the pod needs no network and no volume. This file is the pod's command, and may import only the standard library.

A connection begins with lines of JSON. The client says `{key, settings, archives: {NAME: ID}}`, and gets:

    {"status": "starting"}                  It has to wait.
    {"status": "send", "archive": NAME}     It answers `{size}`, and that many bytes of a .tar.gz.
    {"status": "failed", "error": TEXT}     The server cannot start.
    {"status": "ready"}                     The rest of the connection is the server's.
"""

import asyncio
import hmac
import json
import os
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
import time
import venv
from contextlib import suppress
from pathlib import Path
from typing import Any

KEY_VARIABLE = "NRL_ENVIRONMENT_KEY"
BACKLOG = 4096
_CHUNK_BYTES = 2**20
_UPLOAD_STALL_SECONDS = 120
_FAILURE_SECONDS = 30  # All who have waited for a start get its failure, and do not each try again.


class Gateway:
    """Keeps one server running, with the settings and the archives that the latest client named."""

    def __init__(self, key: str, folder: Path) -> None:
        self._key = key
        self._folder = folder
        self._socket = folder / "socket"
        self._lock = asyncio.Lock()
        self._archives: dict[str, str] = {}
        self._wanted: object = None
        self._server: asyncio.subprocess.Process | None = None
        self._error = ""
        self._failed_at = 0.0

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            hello = json.loads(await reader.readline())
            if not hmac.compare_digest(hello["key"].encode(), self._key.encode()):
                await _say(writer, status="failed", error="the key is not that of this run")
                return
            if self._lock.locked() or not self._serves(hello):
                await _say(writer, status="starting")
                async with self._lock:
                    await self._bring_up(hello, reader, writer)
            if self._error:
                await _say(writer, status="failed", error=self._error)
                return
            server_reader, server_writer = await asyncio.open_unix_connection(self._socket)
            await _say(writer, status="ready")
            await asyncio.gather(_copy(reader, server_writer), _copy(server_reader, writer))
        except (OSError, ValueError, KeyError, EOFError, asyncio.TimeoutError):
            pass  # A readiness probe, or a client that has left. A client that has not sees the connection end.
        finally:
            writer.close()

    def _serves(self, hello: dict[str, Any]) -> bool:
        """Whether the server for these settings is running, or has just failed to start."""
        if self._wanted != hello or not self._server:
            return False
        if self._error:
            return time.monotonic() < self._failed_at + _FAILURE_SECONDS
        return self._server.returncode is None

    async def _bring_up(
        self, hello: dict[str, Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if self._serves(hello):
            return
        await self._stop_server()
        self._archives.pop("code", None)  # The last server may have changed its files.
        for name, identity in hello["archives"].items():
            if self._archives.get(name) != identity:
                self._archives.pop(name, None)
                await _say(writer, status="send", archive=name)
                await self._receive(name, reader)
                self._archives[name] = identity
        self._error = await self._start_server(hello["settings"], has_packages="packages" in hello["archives"])
        self._failed_at = time.monotonic()
        self._wanted = hello

    async def _receive(self, name: str, reader: asyncio.StreamReader) -> None:
        remaining = json.loads(await asyncio.wait_for(reader.readline(), _UPLOAD_STALL_SECONDS))["size"]
        with tempfile.TemporaryFile(dir=self._folder) as file:
            while remaining:
                reading = reader.readexactly(min(remaining, _CHUNK_BYTES))
                remaining -= file.write(await asyncio.wait_for(reading, _UPLOAD_STALL_SECONDS))
            file.seek(0)
            await asyncio.to_thread(_unpack, file, self._folder / name, as_venv=name == "packages")

    async def _start_server(self, settings: dict[str, Any], *, has_packages: bool) -> str:
        """Returns why the server did not start, or nothing once it listens."""
        python = self._folder / "packages/bin/python" if has_packages else Path(sys.executable)
        problem = self._folder / "problem"
        for file in (self._socket, problem):
            file.unlink(missing_ok=True)
        (self._folder / "settings.json").write_text(json.dumps(settings))
        variables = {"HOME": str(self._folder), "PATH": f"{python.parent}:{os.environ.get('PATH', os.defpath)}"}
        self._server = await asyncio.create_subprocess_exec(
            *(python, "-u", "-m", "nrl_pod.environments.serve", self._folder),
            cwd=self._folder / "code/nrl",
            env={"PYTHONHASHSEED": "0", **os.environ, **variables},
            stdin=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
        while self._server.returncode is None:
            with suppress(OSError):
                _, probe = await asyncio.open_unix_connection(self._socket)
                probe.close()
                return ""
            await asyncio.sleep(0.05)
        return problem.read_text() if problem.exists() else f"it ended with the code {self._server.returncode}"

    async def _stop_server(self) -> None:
        server, self._server = self._server, None
        if server:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            await server.wait()


def _unpack(file: Any, folder: Path, *, as_venv: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(fileobj=file) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Older Pythons have none.
        archive.extractall(folder)
    if as_venv:
        venv.create(folder, symlinks=True)


async def _say(writer: asyncio.StreamWriter, **message: str) -> None:
    writer.write(json.dumps(message).encode() + b"\n")
    await writer.drain()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            writer.write(chunk)
            await writer.drain()
    writer.close()


async def _main(option: str, number: str) -> None:
    """Listens on `--port NUMBER`, or on the socket `--fd NUMBER`."""
    if option == "--fd":
        listener = socket.socket(fileno=int(number))
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", int(number)), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", int(number)))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    gateway = Gateway(os.environ.pop(KEY_VARIABLE), Path(tempfile.mkdtemp(prefix="nrl-")))
    server = await asyncio.start_server(gateway.handle, sock=listener, backlog=BACKLOG, limit=_CHUNK_BYTES)
    await server.serve_forever()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # A pod's first process ignores it otherwise.
    asyncio.run(_main(*sys.argv[1:]))
