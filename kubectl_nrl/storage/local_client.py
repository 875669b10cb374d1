"""Reads a run directory on this machine, with the requests that `StorageClient` would send to a pod."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.storage.client import FileRange, StorageClient
from nrl_api.errors import UserError
from nrl_api.storage.appendable_file import AppendableFile
from nrl_operator.transfer.__main__ import BLOCK_BYTES
from nrl_operator.transfer.queries import Query, ResponseT


class LocalStorageClient(StorageClient):
    """A client that needs no cluster. It only reads."""

    def __init__(self) -> None:
        super().__init__(Kubectl())

    def read(self, run: Object, path: str, offset: int) -> bytes:
        return AppendableFile(Path(path)).read(offset, self.READ_BYTES)

    def query(self, run: Object, location: str, query: Query[ResponseT]) -> ResponseT:
        return query.execute(Path(location))

    def stream(self, run: Object, folder: str, ranges: Iterable[FileRange]) -> Iterator[bytes]:
        file_named = cache(lambda name: AppendableFile(Path(folder, name)))
        for name, offset, size in ranges:
            for block_offset in range(offset, offset + size, BLOCK_BYTES):
                block_size = min(BLOCK_BYTES, offset + size - block_offset)
                block = file_named(name).read(block_offset, block_size)
                if len(block) != block_size:
                    raise UserError(f"{name} was removed or replaced while it was read; try again")
                yield block
