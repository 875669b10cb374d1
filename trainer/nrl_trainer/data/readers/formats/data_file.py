"""Opens a file of rows, whether it is plain, compressed, or a member of a zip archive.

The first bytes tell the compression. `fsspec.open(compression="infer")` goes by the suffix, which may be wrong.
"""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.failures import is_outage

HEAD_BYTES = 2**16  # How much of a file's start is looked at to tell its format.
_MAX_COMPRESSION_LAYERS = 3
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_OFFICE_MEMBERS = {"[Content_Types].xml", "META-INF/manifest.xml", "Index/Document.iwa"}  # Excel, ODF and Numbers.
_TXT_SUFFIX = re.compile(r"\.txt(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)


def _open_zstd(stream: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


@dataclass(frozen=True)
class DataFile:
    """A file of a data set, or a member of a zip archive."""

    path: Path
    label: str  # The path as the user knows it, for messages.
    name: str  # The path within the data set, which may name a split.
    member: str | None = None  # The name within the zip archive at `path`.

    @property
    def is_txt(self) -> bool:
        return bool(_TXT_SUFFIX.search(self.name))

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Gives the decompressed bytes, as a stream that can peek at `HEAD_BYTES`."""
        with self.explain_errors(), ExitStack() as stack:
            raw: Any = stack.enter_context(self.path.open("rb", buffering=0))
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(raw))
                raw = stack.enter_context(self._open_member(archive, self.member))
            for _ in range(_MAX_COMPRESSION_LAYERS):
                stream = stack.enter_context(io.BufferedReader(raw, HEAD_BYTES))
                decompress = _decompressor_for(stream.peek(HEAD_BYTES))
                if not decompress:
                    break
                raw = decompress(stream)
            yield stream

    def members(self) -> list["DataFile"]:
        """Returns the members of a zip archive. Any other file is its own only member."""
        with self.explain_errors(), self.path.open("rb") as stream:
            if not stream.read(4).startswith(_ZIP_MAGIC):
                return [self]
            with zipfile.ZipFile(stream) as archive:
                names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        if _OFFICE_MEMBERS.intersection(names):
            raise UserError(f"{self.label}: this is a spreadsheet or an office document; save the sheet as CSV UTF-8")
        if len(set(names)) < len(names):
            raise UserError(f"{self.label}: the archive has two files of one name; pack it anew")
        # The name of an archive of several files says nothing of their splits.
        prefix = f"{self.name}/" if len(names) == 1 else ""
        return [replace(self, label=f"{self.label}/{name}", name=prefix + name, member=name) for name in names]

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turns an error of reading or of decompressing into one that names this file."""
        try:
            yield
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if isinstance(error, OSError) and error.errno:
                message = f"{self.label}: cannot read it: {error.strerror}"
                raise UserError(message) from (error if is_outage(error) else None)
            raise self.damaged_error(error) from None

    def damaged_error(self, cause: Exception) -> UserError:
        return UserError(f"{self.label}: it is truncated or damaged ({one_line(str(cause), 200)}); copy it again")

    def _open_member(self, archive: zipfile.ZipFile, member: str) -> Any:
        try:
            return archive.open(member)
        except RuntimeError:
            raise UserError(f"{self.label}: it has a password or an unusual compression; unpack it first") from None


def _decompressor_for(head: bytes) -> Callable[[io.BufferedReader], Any] | None:
    return next((decompress for magic, decompress in _DECOMPRESSORS.items() if re.match(magic, head)), None)
