"""Reaches files in a run's storage, on a claim or in an object store, and outlasts a lost pod or connection."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self, TypeVar, get_type_hints

from pydantic import ValidationError

from kubectl_nrl.cluster.kubectl import POLL_SECONDS, Kubectl, KubectlError, Object
from kubectl_nrl.output import terminal
from kubectl_nrl.storage import frames
from kubectl_nrl.storage.reader_pod import ReaderPod
from nrl_api.errors import UserError
from nrl_api.spec.pods import UNWRITABLE_VOLUME_HINT
from nrl_operator.manifests.containers import REPORTER
from nrl_operator.transfer.__main__ import REFUSED
from nrl_operator.transfer.queries import FindSize, Query, ResponseT, serialize_query

_T = TypeVar("_T")
_SMALL_BYTES = 2**20  # Sending this in vain is quicker than asking first.
_TRANSFER = ("python", "-m", "nrl_operator.transfer")
# As `GrowingFile` does, this prefers nrl's private copy of a file that someone else has written to.
_READ = (
    'file="${1%/*}/.nrl/${1##*/}"; [ -f "$file" ] || file="$1"; '
    '[ ! -e "$file" ] || tail -c "+$2" -- "$file" | head -c "$3"'
)


class FileRange(NamedTuple):
    """A range of a file."""

    name: str
    offset: int
    size: int


def run_directory(run: Object) -> str:
    status = run.get("status", {})
    if not status.get("runDirectory"):
        reason = status.get("message") or "no status"
        raise UserError(f"{run['metadata']['name']} has no files, since it has not started: {reason}")
    return str(status["runDirectory"])


class StorageClient:
    CHUNK = 32 * 2**20

    def __init__(self, kubectl: Kubectl, *, patience: float = 20, via_head: bool = True) -> None:
        """It gives up once it has made no headway for `patience` seconds."""
        self._kubectl = kubectl
        self._patience = patience
        self._via_head = via_head
        self._gateways: dict[tuple[str, bool], ReaderPod] = {}
        self._failing_since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for gateway in self._gateways.values():
            gateway.close()

    def read(self, run: Object, path: str, offset: int) -> bytes:
        """Up to CHUNK bytes. A missing file is empty."""
        command = ["sh", "-c", _READ, "sh", path, str(offset + 1), str(self.CHUNK)]
        if "://" in path:
            command = [*_TRANSFER, "read", path, str(offset), str(self.CHUNK)]
        return self._exec(run, command, bytes)

    def query(self, run: Object, location: str, question: Query[ResponseT]) -> ResponseT:
        kind: type[ResponseT] = get_type_hints(question.execute)["return"]
        return self._exec(run, [*_TRANSFER, "ask", location, serialize_query(question)], kind.model_validate_json)

    def stream(self, run: Object, folder: str, parts: Iterable[FileRange]) -> Iterator[bytes]:
        """The parts in turn, in checked blocks of which none spans two. After a failure it goes on where it was."""
        left = deque(part for part in parts if part.size)
        gateway = self._gateway(run, writing=False)
        while left:
            try:
                command = self._kubectl.command(*_in(gateway.pod(), stdin=True), *_TRANSFER, "send", folder)
                for block in frames.blocks(command, list(left), sum(part.size for part in left)):
                    name, offset, size = left.popleft()
                    if len(block) < size:
                        left.appendleft(FileRange(name, offset + len(block), size - len(block)))
                    self._failing_since = None
                    yield block
            except KubectlError as error:
                self._bear(error, gateway)

    def contents(self, run: Object, path: str, last: int | None = None) -> bytes:
        """All of a file, or its `last` bytes, checked. A missing file is empty."""
        folder, _, name = path.rpartition("/")
        size = self.query(run, path, FindSize()).size
        start = 0 if last is None else max(0, size - last)
        return b"".join(self.stream(run, folder, [FileRange(name, start, size - start)]))

    def upload(self, run: Object, file: Path, digest: str, location: str) -> None:
        """Unless the storage has that content there already."""
        size = file.stat().st_size
        write = [*_TRANSFER, "write", location, digest]
        news = f"Uploading {terminal.size(size)} of code and data"
        if size <= _SMALL_BYTES:
            if self._exec(run, write, bytes, writing=True, file=file):
                terminal.note(news)
        elif self._exec(run, [*_TRANSFER, "checksum", location], bytes.strip, writing=True) != digest.encode():
            terminal.note(news)
            self._exec(run, write, bytes, writing=True, file=file)

    def remove(self, run: Object, location: str) -> None:
        self._exec(run, [*_TRANSFER, "remove", location], bytes, writing=True)

    def _exec(
        self,
        run: Object,
        command: list[str],
        parse: Callable[[bytes], _T],
        *,
        writing: bool = False,
        file: Path | None = None,
    ) -> _T:
        gateway = self._gateway(run, writing=writing)
        self._failing_since = None
        while True:
            try:
                result = parse(self._kubectl(*_in(gateway.pod(), stdin=bool(file)), *command, file=file))
            except KubectlError as error:
                self._bear(error, gateway)
            except ValidationError:
                self._bear(KubectlError("the answer from the run's storage was cut short"), gateway)
            else:
                self._failing_since = None
                return result

    def _gateway(self, run: Object, *, writing: bool) -> ReaderPod:
        new = ReaderPod(self._kubectl, run, writing=writing, via_head=self._via_head)
        return self._gateways.setdefault((run["metadata"]["uid"], writing), new)

    def _bear(self, error: KubectlError, gateway: ReaderPod) -> None:
        """Returns when it is time for another try."""
        reason, refused, _ = str(error).partition(f" command terminated with exit code {REFUSED}")
        if refused and "Permission denied" in reason and gateway.writes_to_a_claim:
            raise KubectlError(f"{reason}; {UNWRITABLE_VOLUME_HINT}") from None
        if refused or "forbidden" in reason.lower():
            raise KubectlError(reason) from None
        if "Traceback (most recent call last)" in reason:
            raise KubectlError(
                f"nrl failed in the run's pod; is the operator as new as this plugin? ({reason})"
            ) from None
        gateway.failed()
        if self._failing_since is None:  # Most often the pod has just ended, so the first time is no news.
            self._failing_since = time.monotonic()
        elif (waited := time.monotonic() - self._failing_since) > self._patience:
            raise error
        else:
            terminal.note(f"warning: {error}; trying again")
            time.sleep(min(10, max(POLL_SECONDS, waited / 2)))


def _in(pod: str, *, stdin: bool) -> list[str]:
    return ["exec", pod, f"--container={REPORTER}", *(["--stdin"] if stdin else []), "--"]
