"""Blanks out the values of a run's Secrets, which the operator shows to a container, and tokens of known forms."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from nrl_api.redaction import token_patterns
from nrl_api.spec.pods import CONTROL_PATH

PREFIX = "NRL_MASK_"
FOLDER = f"{CONTROL_PATH}/mask"
SHORTEST = 8  # Shorter values, such as "true" or "admin", stand in ordinary lines too.
_LONGEST = 2**14
_MAX_FILE_BYTES = 2**20  # The most that a Secret holds.
_ELLIPSIS = "…".encode()


class Mask:
    """Replaces secrets with asterisks.

    It keeps lengths, so a position in a masked log is the same as in the plain one.
    """

    def __init__(self, values: Iterable[bytes] = ()) -> None:
        lines = {line.strip()[:_LONGEST] for value in values for line in value.splitlines()}
        quoted = {json.dumps(line.decode(errors="replace"))[1:-1].encode() for line in lines}
        self._values = sorted((form for form in lines | quoted if len(form) >= SHORTEST), key=len, reverse=True)
        self.max_secret_bytes = max(token_patterns.MAX_LENGTH, len(self._values[0]) if self._values else 0)

    @classmethod
    def of_this_container(cls, folder: Path = Path(FOLDER)) -> Self:
        """Returns the mask for the Secrets that the operator has given this container, as variables and as files."""
        values = [value for name, value in os.environb.items() if name.startswith(PREFIX.encode())]
        for file in folder.rglob("*"):
            with suppress(OSError):  # It may not be ours to read.
                if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
                    values.append(file.read_bytes())
        return cls(values)

    def data(self, data: bytes) -> bytes:
        """Returns the bytes with every secret blanked out."""
        masked = bytearray(data)
        for value in self._values:  # Each is looked for in the original, since two may overlap.
            start = data.find(value)
            while start >= 0:
                masked[start : start + len(value)] = b"*" * len(value)
                start = data.find(value, start + 1)
        for start, end in token_patterns.secret_spans(data):
            masked[start:end] = re.sub(rb"\S", b"*", masked[start:end])  # A private key keeps its lines.
        return bytes(masked)

    def undecided(self, data: bytes) -> int:
        """Returns how many of the last bytes could yet turn out to be part of a secret."""
        return max(self._partial_value_bytes(data), token_patterns.undecided(data))

    def _partial_value_bytes(self, data: bytes) -> int:
        """Returns how many of the last bytes are the beginning of a known value."""
        longest = len(self._values[0]) if self._values else 0
        tail = data[max(data.rfind(b"\n") + 1, len(data) - longest) :]
        for start in range(len(tail)):
            suffix = tail[start:]
            if any(value.startswith(suffix) and value != suffix for value in self._values):
                return len(suffix)
        return 0

    def text(self, text: str) -> str:
        """Returns the text with every secret blanked out, also one that an ellipsis has cut short."""
        parts = []
        for part in self.data(text.encode(errors="replace")).split(_ELLIPSIS):
            partial = self._partial_value_bytes(part)
            parts.append(part[:-partial] + b"*" * partial if partial >= SHORTEST else part)
        return _ELLIPSIS.join(parts).decode(errors="replace")
