"""Goes over a data set once before training, to find its bad rows early and to note which rows are dropped."""

import hashlib
import json
import logging
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice
from pathlib import Path

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.tokenization import CONVERSATION_TOO_LONG, PROMPT_TOO_LONG, RowTokenizer, TokenizedRow
from nrl_trainer.models import vision

log = logging.getLogger(__name__)
_MAX_WARNINGS = 20


@dataclass
class ValidationResult:
    """Which rows of a data set are kept, and why the others are dropped."""

    kept: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # By reason.
    shortest: dict[str, int] = field(default_factory=dict)  # The fewest tokens of a row that was too long, by reason.
    shortest_is_partial: bool = False  # Whether some of those rows were tokenized only in part.
    gaps: "array[int]" = field(default_factory=lambda: array("I"))  # For each dropped row, the kept rows before it.
    warnings: dict[str, int] = field(default_factory=dict)  # Each with the index of the first row that it is about.

    def __str__(self) -> str:
        text = "1 row" if self.kept == 1 else f"{self.kept} rows"
        if self.truncated:
            text += f", {self.truncated} of them truncated"
        reasons = ", ".join(f"{count} for {reason}" for reason, count in self.dropped.most_common())
        return f"{text}; dropped: {reasons or 'none'}"

    def add(self, row: TokenizedRow) -> None:
        """Counts the next row of the data set."""
        for warning in row.warnings:
            if len(self.warnings) < _MAX_WARNINGS:
                self.warnings.setdefault(warning, row.index)
        if not row.dropped:
            self.kept += 1
            self.truncated += row.truncated
            return
        self.dropped[row.dropped] += 1
        self.gaps.append(self.kept)
        if row.dropped == PROMPT_TOO_LONG:
            length = max(sequence.prompt_length for sequence in row.sequences)
        elif row.dropped == CONVERSATION_TOO_LONG:
            length = max(len(sequence.tokens) for sequence in row.sequences)
        else:
            return
        self.shortest[row.dropped] = min(length, self.shortest.get(row.dropped, length))
        self.shortest_is_partial |= any(sequence.partial for sequence in row.sequences)

    def table_index(self, kept_index: int) -> int:
        """Returns the index in the table of the row that has `kept_index` among the kept ones."""
        return kept_index + bisect_right(self.gaps, kept_index)

    def warning_lines(self, tokenizer: RowTokenizer) -> list[str]:
        """Returns each warning after the file and the line of its first row."""
        return [one_line(f"{tokenizer.table.locate(index)}: {warning}") for warning, index in self.warnings.items()]

    def require_rows(self, tokenizer: RowTokenizer) -> None:
        """Refuses a data set of which no row is kept, and names the limit if one is to blame."""
        if self.kept:
            return
        for reason, what, limit in (
            (PROMPT_TOO_LONG, "prompt", tokenizer.limits.prompt),
            (CONVERSATION_TOO_LONG, "conversation", tokenizer.limits.total),
        ):
            if limit.tokens < 1:
                raise UserError(f"{limit.field}: leaves no room for a {what} in the model's context; lower it")
            if list(self.dropped) == [reason]:
                shortest = f"at least {self.shortest[reason]}" if self.shortest_is_partial else self.shortest[reason]
                raise UserError(
                    f"{limit.field}: every {what} has more than {limit.tokens} tokens; "
                    f"the shortest in spec.data.{tokenizer.field} has {shortest}"
                )
        raise UserError(f"spec.data.{tokenizer.field}: that leaves {self}; `kubectl nrl data` shows them")


def validate(tokenizer: RowTokenizer, max_rows: int | None, cache_folder: Path | None) -> ValidationResult:
    """Tokenizes the rows until `max_rows` are kept, unless `cache_folder` has the result from an earlier attempt."""
    cache_file = cache_folder / f"validation-{_cache_key(tokenizer, max_rows)}" if cache_folder else None
    if cache_file and (cached := _load(cache_file)):
        return cached
    result = ValidationResult()
    for row in tokenize_in_order(tokenizer, max_rows):
        result.add(row)
    result.require_rows(tokenizer)
    if cache_file:
        _save(result, cache_file)
    return result


def tokenize_in_order(tokenizer: RowTokenizer, max_rows: int | None) -> Iterator[TokenizedRow]:
    """Yields the rows in the file's order, the dropped ones too, until `max_rows` are kept. No later row is read."""
    rows = enumerate(tokenizer.table.rows)
    if max_rows is None:
        yield from tokenizer.tokenize(rows)
        return
    missing = max_rows
    unread = len(tokenizer.table.rows)
    while missing and unread:
        for row in tokenizer.tokenize(islice(rows, missing)):
            unread -= 1
            if not row.dropped:
                missing -= 1
            yield row


def _cache_key(tokenizer: RowTokenizer, max_rows: int | None) -> str:
    """Returns a digest of all that decides the result. Our code does too, as another version may drop other rows."""
    code = [file.read_bytes() for file in _source_files()]
    settings = (tokenizer.roles, tokenizer.limits, tokenizer.prefix, max_rows, tokenizer.chat.fingerprint)
    parts = (tokenizer.table.cache_key, settings, tokenizer.image_refusal, code, version("transformers"))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _source_files() -> list[Path]:
    """Returns the modules of this package and of its subfolders, and the one that counts an image's tokens."""
    return [*sorted(Path(__file__).parent.rglob("*.py")), Path(vision.__file__)]


def _load(file: Path) -> ValidationResult | None:
    with suppress(OSError, ValueError):
        digest, header, gaps = file.read_bytes().split(b"\n", 2)
        if digest == _digest(header, gaps):
            kept, truncated, dropped, warnings = json.loads(header)
            return ValidationResult(kept, truncated, Counter(dropped), gaps=array("I", gaps), warnings=warnings)
    return None


def _save(result: ValidationResult, file: Path) -> None:
    header = json.dumps([result.kept, result.truncated, result.dropped, result.warnings]).encode()
    gaps = result.gaps.tobytes()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"\n".join([_digest(header, gaps), header, gaps]))  # Half written, it fails its digest.
    except OSError as error:
        log.warning("The next start will read the data again, since %s cannot be written: %s", file, error.strerror)


def _digest(header: bytes, gaps: bytes) -> bytes:
    return hashlib.sha256(header + gaps).hexdigest().encode()
