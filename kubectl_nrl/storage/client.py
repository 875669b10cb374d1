"""Reads and writes files in a run's storage, on a claim or in an object store.

    StorageClient -> kubectl exec -> python -m nrl_operator.transfer, in a `ReaderPod` -> the storage

Every request is tried again after a lost pod or connection, and a stream continues where it broke off.
"""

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
RETRY_SECONDS = 20
_SMALL_UPLOAD_BYTES = 2**20  # Sending this much in vain is quicker than asking first whether it is there.
_TRANSFER = ("python", "-m", "nrl_operator.transfer")
# As `AppendableFile` does, this prefers nrl's private copy of a file that someone else has written to.
_READ_SCRIPT = (
    'file="${1%/*}/.nrl/${1##*/}"; [ -f "$file" ] || file="$1"; '
    '[ ! -e "$file" ] || tail -c "+$2" -- "$file" | head -c "$3"'
)


class FileRange(NamedTuple):
    """A range of bytes in a file, which is named relative to a folder."""

    name: str
    offset: int
    size: int


def run_directory(run: Object) -> str:
    """Returns the path or URI of the run's directory. It is an error if the run has none yet."""
    status = run.get("status", {})
    if not status.get("runDirectory"):
        reason = status.get("message") or "no status"
        raise UserError(f"{run['metadata']['name']} has no files, since it has not started: {reason}")
    return str(status["runDirectory"])


class StorageClient:
    """A client for the storage of any number of runs. Leaving its context deletes the pods that it has created."""

    READ_BYTES = 32 * 2**20

    def __init__(self, kubectl: Kubectl, *, retry_seconds: float = RETRY_SECONDS, via_head: bool = True) -> None:
        """It gives up once it has made no progress for `retry_seconds`. Without `via_head`, it never uses a head."""
        self._kubectl = kubectl
        self._retry_seconds = retry_seconds
        self._via_head = via_head
        self._pods: dict[tuple[str, bool], ReaderPod] = {}  # By the run's UID, and whether the pod may write.
        self._hosts: dict[str, Object] = {}  # The run whose pod serves a run that is gone, by the latter's UID.
        self._failing_since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pod in self._pods.values():
            pod.close()

    def reach_through(self, host: Object, run: Object) -> None:
        """Serves the requests about `run`, whose RLRun is gone, with the pod of another run on its storage."""
        self._hosts[run["metadata"]["uid"]] = host

    def read(self, run: Object, path: str, offset: int) -> bytes:
        """Returns up to `READ_BYTES` of a file, from `offset` on. A missing file is empty."""
        if "://" in path:
            command = [*_TRANSFER, "read", path, str(offset), str(self.READ_BYTES)]
        else:
            command = ["sh", "-c", _READ_SCRIPT, "sh", path, str(offset + 1), str(self.READ_BYTES)]
        return self._exec(run, command, bytes)

    def query(self, run: Object, location: str, query: Query[ResponseT]) -> ResponseT:
        """Executes the query on a file or folder, in the pod, and returns its response."""
        response_type: type[ResponseT] = get_type_hints(query.execute)["return"]
        command = [*_TRANSFER, "ask", location, serialize_query(query)]
        return self._exec(run, command, response_type.model_validate_json)

    def stream(self, run: Object, folder: str, ranges: Iterable[FileRange]) -> Iterator[bytes]:
        """Yields the ranges in order, in checksummed blocks. No block spans two ranges."""
        remaining = deque(file_range for file_range in ranges if file_range.size)
        pod = self._pod_for(run, writing=False)
        while remaining:
            try:
                command = self._kubectl.command(*_exec_arguments(pod, stdin=True), *_TRANSFER, "send", folder)
                total_bytes = sum(file_range.size for file_range in remaining)
                for block in frames.read_blocks(command, list(remaining), total_bytes):
                    name, offset, size = remaining.popleft()
                    if len(block) < size:
                        remaining.appendleft(FileRange(name, offset + len(block), size - len(block)))
                    self._failing_since = None
                    yield block
            except KubectlError as error:
                self._back_off_or_raise(error, pod)

    def contents(self, run: Object, path: str, last_bytes: int | None = None) -> bytes:
        """Returns all of a file, or its `last_bytes`, checksummed. A missing file is empty."""
        folder, _, name = path.rpartition("/")
        size = self.query(run, path, FindSize()).size
        start = 0 if last_bytes is None else max(0, size - last_bytes)
        return b"".join(self.stream(run, folder, [FileRange(name, start, size - start)]))

    def upload(self, run: Object, file: Path, digest: str, location: str) -> None:
        """Uploads the file, unless the storage has that content there already."""
        size = file.stat().st_size
        write_command = [*_TRANSFER, "write", location, digest]
        notice = f"Uploading {terminal.size(size)} of code and data"
        if size <= _SMALL_UPLOAD_BYTES:
            was_written = self._exec(run, write_command, bytes, writing=True, file=file)
            if was_written:
                terminal.note(notice)
            return
        stored_digest = self._exec(run, [*_TRANSFER, "checksum", location], bytes.strip, writing=True)
        if stored_digest != digest.encode():
            terminal.note(notice)
            self._exec(run, write_command, bytes, writing=True, file=file)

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
        """Runs the command in the pod, with `file` as its input, until its output can be parsed."""
        pod = self._pod_for(run, writing=writing)
        self._failing_since = None
        while True:
            try:
                output = self._kubectl(*_exec_arguments(pod, stdin=bool(file)), *command, file=file)
                result = parse(output)
            except KubectlError as error:
                self._back_off_or_raise(error, pod)
            except ValidationError:
                self._back_off_or_raise(KubectlError("the response from the run's storage was cut short"), pod)
            else:
                self._failing_since = None
                return result

    def _pod_for(self, run: Object, *, writing: bool) -> ReaderPod:
        run = self._hosts.get(run["metadata"]["uid"], run)
        key = (run["metadata"]["uid"], writing)
        if key not in self._pods:
            self._pods[key] = ReaderPod(self._kubectl, run, writing=writing, via_head=self._via_head)
        return self._pods[key]

    def _back_off_or_raise(self, error: KubectlError, pod: ReaderPod) -> None:
        """Returns when it is time for another try, or raises if that would not help."""
        reason, was_refused, _ = str(error).partition(f" command terminated with exit code {REFUSED}")
        if was_refused and "Permission denied" in reason and pod.writes_to_a_claim:
            raise KubectlError(f"{reason}; {UNWRITABLE_VOLUME_HINT}") from None
        if was_refused or "forbidden" in reason.lower():
            raise KubectlError(reason) from None
        if "Traceback (most recent call last)" in reason:
            raise KubectlError(
                f"nrl failed in the run's pod; is the operator as new as this plugin? ({reason})"
            ) from None
        pod.mark_failed()
        if self._failing_since is None:  # Most often the pod has just ended, so the first failure gets no warning.
            self._failing_since = time.monotonic()
            return
        waited = time.monotonic() - self._failing_since
        if waited > self._retry_seconds:
            raise error
        terminal.note(f"warning: {error}; trying again")
        time.sleep(min(10, max(POLL_SECONDS, waited / 2)))


def _exec_arguments(pod: ReaderPod, *, stdin: bool) -> list[str]:
    """Returns kubectl's arguments up to the command, once the pod is ready."""
    flags = ["--stdin"] if stdin else []
    return ["exec", pod.ensure_ready(), f"--container={REPORTER}", *flags, "--"]
