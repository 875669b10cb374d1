"""A file system through which DuckDB reads files in an object store, with one request for each range that it needs.

The stores' own clients would read 50 MiB ahead in each file, and ask again for the sizes that the listing has given.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from nrl_api.storage import fs
from nrl_api.storage.rollouts import RolloutFile


class StoredRanges(AbstractFileSystem):  # type: ignore[misc]
    """Holds just the listed files, each under its name."""

    protocol = "nrl"
    cachable = False

    def __init__(self, files: Sequence[RolloutFile]) -> None:
        super().__init__()
        self._files = {file.path.name: file for file in files}
        self._listed_at = datetime.now(UTC)

    @classmethod
    def location_of(cls, file: RolloutFile) -> str:
        return f"{cls.protocol}://{file.path.name}"

    def info(self, path: str, **_: object) -> dict[str, Any]:
        file = self._file(path)
        return {"name": file.path.name, "size": file.size, "type": "file"}

    def modified(self, path: str) -> datetime:
        return self._listed_at

    def cat_file(self, path: str, start: int = 0, end: int | None = None, **_: object) -> bytes:
        file = self._file(path)
        return fs.read_range(file.path, start, min(file.size, file.size if end is None else end) - start)

    def _open(self, path: str, mode: str = "rb", **_: object) -> Any:
        return AbstractBufferedFile(self, path, mode, cache_type="none")

    def _file(self, path: str) -> RolloutFile:
        return self._files[self._strip_protocol(path)]
