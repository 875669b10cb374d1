"""The files of a checkpoint, for `torch.distributed.checkpoint`: on a disk or in an object store, with checksums."""

import hashlib
import io
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, cast

from torch.distributed.checkpoint.filesystem import FileSystem

from nrl_api import places
from nrl_api.stored import StoredFile

_Name = str | os.PathLike[str]


class Files(FileSystem):
    """The library sees bare names, and we supply the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.written: dict[str, StoredFile] = {}
        self.error: OSError | None = None  # PyTorch's writer hides it behind one of its own.

    @contextmanager
    def create_stream(self, path: _Name, mode: str) -> Generator[io.IOBase, None, None]:
        file = self._at(path)
        with places.as_os_errors(file), file.open(mode) as stream:
            if mode == "rb":
                yield cast(io.IOBase, stream)
                return
            summing = _Summing(stream)
            try:
                yield summing
            finally:
                self.error = self.error or summing.error
        places.flush(file)
        self.written[file.name] = StoredFile(size=summing.tell(), sha256=summing.digest.hexdigest())

    def rename(self, path: _Name, new_path: _Name) -> None:
        old, new = self._at(path), self._at(new_path)
        old.rename(new)
        self.written[new.name] = self.written.pop(old.name)

    def mkdir(self, path: _Name) -> None:
        places.make_folder(self._folder)

    def exists(self, path: _Name) -> bool:
        return self._at(path).exists()

    def rm_file(self, path: _Name) -> None:
        self._at(path).unlink()

    def _at(self, path: _Name) -> Path:
        return self._folder / PurePath(path).name


class _Summing(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._size, self.digest = stream, 0, hashlib.sha256()
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        try:
            self._stream.write(data)
        except OSError as error:
            self.error = self.error or error
            raise
        self.digest.update(data)
        size = memoryview(data).nbytes
        self._size += size
        return size
