"""Opens a file of rows, through whatever it is packed in."""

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

HEAD = 2**16  # The bytes by which a format is known.
ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_LAYERS = 3
_TXT = re.compile(r"\.txt(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
_WORKBOOK = "a spreadsheet or an office document; save the sheet as CSV UTF-8"


@dataclass(frozen=True)
class DataFile:
    """A file, or a member of a zip archive."""

    file: Path
    shown: str  # As the user knows it.
    name: str  # Within the data set.
    member: str | None = None

    @property
    def is_txt(self) -> bool:
        return bool(_TXT.search(self.name))

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        with self.reading(), ExitStack() as stack:
            raw: Any = stack.enter_context(self.file.open("rb", buffering=0))
            if self.member:
                raw = stack.enter_context(_member(stack.enter_context(zipfile.ZipFile(raw)), self))
            for _ in range(_LAYERS):
                stream = stack.enter_context(io.BufferedReader(raw, HEAD))
                head = stream.peek(HEAD)
                if not (unpack := next((each for mark, each in _COMPRESSIONS.items() if re.match(mark, head)), None)):
                    break
                raw = unpack(stream)
            yield stream

    def unpacked(self) -> list["DataFile"]:
        """The members, if it is a zip archive, and else itself."""
        with self.reading(), self.file.open("rb") as stream:
            if not stream.read(4).startswith(ZIP):
                return [self]
            with zipfile.ZipFile(stream) as archive:
                names = [each.filename for each in archive.infolist() if not each.is_dir()]
        if {"[Content_Types].xml", "META-INF/manifest.xml", "Index/Document.iwa"} & set(names):
            raise UserError(f"{self.shown}: this is {_WORKBOOK}")
        if len(set(names)) < len(names):
            raise UserError(f"{self.shown}: the archive has two files of one name; pack it anew")
        # The name of an archive of several files says nothing of their splits.
        above = f"{self.name}/" if len(names) == 1 else ""
        return [replace(self, shown=f"{self.shown}/{name}", name=above + name, member=name) for name in names]

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if isinstance(error, OSError) and error.errno:
                message = f"{self.shown}: cannot read it: {error.strerror}"
                raise UserError(message) from (error if is_outage(error) else None)
            raise self.damaged(error) from None

    def damaged(self, error: Exception) -> UserError:
        return UserError(f"{self.shown}: it is cut off or damaged ({one_line(str(error), 200)}); copy it again")


def require_readable(head: bytes, shown: str) -> None:
    """Names what people take for data, and is none that we read."""
    for mark, what in _OTHERS.items():
        if re.match(mark, head, re.DOTALL):
            raise UserError(f"{shown}: this is {what}")


def _member(archive: zipfile.ZipFile, part: DataFile) -> Any:
    try:
        return archive.open(part.member or "")
    except RuntimeError:
        raise UserError(f"{part.shown}: it has a password or an unusual compression; unpack it first") from None


def _zstd(stream: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


_COMPRESSIONS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
}
_OTHERS = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the data; run git lfs pull",
    rb"\xd0\xcf\x11\xe0": _WORKBOOK,
    rb"PK\x03\x04": "a zip archive or a spreadsheet within an archive; unpack it first",
    rb".{257}ustar[\x00 ]": "a tar archive; unpack it, and name the folder",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "packed with 7z, rar or lz4; unpack it first",
    rb"SQLite format 3\x00": "an SQLite database; export the table as CSV or JSONL",
    rb"```": "a Markdown code block; remove the lines of ``` around the rows",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a document or an image, and not a file of rows",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|\?xml)": "a web page or XML; download the raw file of rows",
}
