"""The one pass over a set, which finds its bad rows before training does, and notes which rows are dropped."""

import hashlib
import json
import logging
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.tokenization import LONG_PROMPT, LONG_WHOLE, RowTokenizer, TokenizedRow
from nrl_trainer.models import vision

log = logging.getLogger(__name__)
_MOST_WARNINGS = 20


@dataclass
class ValidationResult:
    kept: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # By reason.
    shortest: dict[str, int] = field(default_factory=dict)  # Of those dropped for each reason.
    partial: bool = False  # Whether some of those were tokenized only in part.
    gaps: "array[int]" = field(default_factory=lambda: array("I"))  # For each dropped row, the kept rows before it.
    warnings: dict[str, int] = field(default_factory=dict)  # Each with the index of the first row that it is about.

    def index_of(self, place: int) -> int:
        """In the table, of the kept row at `place`."""
        return place + bisect_right(self.gaps, place)

    def warning_lines(self, encoder: RowTokenizer) -> list[str]:
        return [one_line(f"{encoder.table.locate(index)}: {warning}") for warning, index in self.warnings.items()]

    def add(self, row: TokenizedRow) -> None:
        for warning in row.warnings:
            if len(self.warnings) < _MOST_WARNINGS:
                self.warnings.setdefault(warning, row.index)
        if not row.dropped:
            self.kept += 1
            self.truncated += row.truncated
            return
        self.dropped[row.dropped] += 1
        self.gaps.append(self.kept)
        if row.dropped in (LONG_PROMPT, LONG_WHOLE):
            length = max(
                side.prompt_length if row.dropped == LONG_PROMPT else len(side.tokens) for side in row.sequences
            )
            self.shortest[row.dropped] = min(length, self.shortest.get(row.dropped, length))
            self.partial |= any(side.partial for side in row.sequences)

    def __str__(self) -> str:
        parts = [
            f"{self.kept} row{'s' * (self.kept != 1)}",
            *[f"{self.truncated} of them truncated"] * bool(self.truncated),
        ]
        reasons = ", ".join(f"{count} for {reason}" for reason, count in self.dropped.most_common())
        return ", ".join(parts) + f"; dropped: {reasons or 'none'}"

    def require_rows(self, encoder: RowTokenizer) -> None:
        if self.kept:
            return
        for reason, what, limit in (
            (LONG_PROMPT, "prompt", encoder.limits.prompt),
            (LONG_WHOLE, "conversation", encoder.limits.whole),
        ):
            if limit.tokens < 1:
                raise UserError(f"{limit.field}: leaves no room for a {what} in the model's context; lower it")
            if list(self.dropped) == [reason]:
                raise UserError(
                    f"{limit.field}: every {what} has more than {limit.tokens} tokens; "
                    f"the shortest in spec.data.{encoder.field} has {'at least ' * self.partial}{self.shortest[reason]}"
                )
        raise UserError(f"spec.data.{encoder.field}: that leaves {self}; `kubectl nrl data` shows them")


def tokenize_in_order(encoder: RowTokenizer, most: int | None) -> Iterator[TokenizedRow]:
    """In the file's order, with those dropped, until `most` are kept. No row after those is looked at."""
    rows: Iterable[tuple[int, dict[str, object]]] = enumerate(encoder.table.rows)
    if most is None:
        yield from encoder.encode(rows)
        return
    rest = iter(rows)
    seen = 0
    while most and seen < len(encoder.table.rows):
        for row in encoder.encode(each for _, each in zip(range(most), rest, strict=False)):
            most = most - (not row.dropped)
            seen = seen + 1
            yield row


def validate(encoder: RowTokenizer, most: int | None, cache: Path | None) -> ValidationResult:
    file = cache / f"survey-{_key(encoder, most)}" if cache else None
    if file and (found := _load(file)):
        return found
    found = ValidationResult()
    for row in tokenize_in_order(encoder, most):
        found.add(row)
    found.require_rows(encoder)
    if file:
        _save(found, file)
    return found


def _key(encoder: RowTokenizer, most: int | None) -> str:
    """Our own code is a part of it, since another version may drop other rows."""
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))] + [
        Path(vision.__file__).read_bytes()
    ]
    settings = (encoder.roles, encoder.limits, encoder.prefix, most, encoder.chat.fingerprint)
    return hashlib.sha256(repr((encoder.table.quick_key, settings, code, version("transformers"))).encode()).hexdigest()


def _load(file: Path) -> ValidationResult | None:
    with suppress(OSError, ValueError):
        digest, header, gaps = file.read_bytes().split(b"\n", 2)
        if digest == _digest(header, gaps):
            kept, truncated, dropped, warnings = json.loads(header)
            return ValidationResult(kept, truncated, Counter(dropped), gaps=array("I", gaps), warnings=warnings)
    return None


def _save(found: ValidationResult, file: Path) -> None:
    header = json.dumps([found.kept, found.truncated, found.dropped, found.warnings]).encode()
    gaps = found.gaps.tobytes()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"\n".join([_digest(header, gaps), header, gaps]))  # Half written, it fails its digest.
    except OSError as error:
        log.warning("The next start will read the data again, since %s cannot be written: %s", file, error.strerror)


def _digest(header: bytes, gaps: bytes) -> bytes:
    return hashlib.sha256(header + gaps).hexdigest().encode()
