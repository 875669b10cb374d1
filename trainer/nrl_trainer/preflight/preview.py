"""Rows as the model will see them, for `kubectl nrl data`, which gets them as plain values."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from nrl_api.schema.base import Json
from nrl_api.spec.data import EvalSet
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat import custom_template
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.table import column_key
from nrl_trainer.data.tokenization import RowTokenizer, TokenizedRow, TokenizedSequence
from nrl_trainer.data.validation import ValidationResult, tokenize_in_order
from nrl_trainer.data.values import without_columnar_artifacts
from nrl_trainer.preflight.data import DataChecks
from nrl_trainer.preflight.findings import Findings

# What follows the prompt in each of a row's sequences. The names are keys of `-o json`.
_COMPLETION_NAMES = {"prompts": (), "demonstrations": ("reply",), "pairs": ("chosen", "rejected")}

Span = tuple[str, bool]  # A stretch of text, and whether its tokens are in the loss.


class DataPreview:
    """Iterates over the tokenized rows of one data set. Its statistics cover the rows that it has yielded so far."""

    def __init__(self, row_tokenizer: RowTokenizer, max_rows: int | None) -> None:
        self._row_tokenizer = row_tokenizer
        self._max_rows = max_rows
        self._completion_names = _COMPLETION_NAMES[row_tokenizer.roles.use]
        self._columns_by_key: dict[str, list[str]] = {}
        for name in row_tokenizer.table.columns:
            self._columns_by_key.setdefault(column_key(name), []).append(name)
        self.validation = ValidationResult()
        self.lengths: dict[str, Counter[int]] = {}  # Histograms of the kept rows' lengths.
        self.first_dropped: dict[str, str] = {}  # For each reason, the location of the first row dropped for it.

    def __iter__(self) -> Iterator[TokenizedRow]:
        for row in tokenize_in_order(self._row_tokenizer, self._max_rows):
            self.validation.add(row)
            if not row.dropped:
                for name, length in self._lengths_of(row).items():
                    self.lengths.setdefault(name, Counter())[length] += 1
            elif row.dropped not in self.first_dropped:
                self.first_dropped[row.dropped] = self.location(row)
            yield row

    def require_rows(self) -> None:
        """Raises if every row was dropped."""
        self.validation.require_rows(self._row_tokenizer)

    def warnings(self) -> list[str]:
        return self.validation.warning_lines(self._row_tokenizer)

    def location(self, row: TokenizedRow) -> str:
        """Returns where the user finds the row."""
        return self._row_tokenizer.table.locate(row.index)

    def spans(self, row: TokenizedRow) -> dict[str, list[Span]]:
        """Returns the text of each of the row's sequences, split where its loss mask changes."""
        names = self._completion_names or ("prompt",)
        return {name: _spans(sequence) for name, sequence in zip(names, row.sequences, strict=False)}

    def record(self, row: TokenizedRow, extra_fields: Json) -> Json:
        """Returns the row for `-o json`. It names no file, so rows that are saved in two ways give the same records."""
        record: Json = {"prompt": "", "length": 0}
        if row.sequences:
            first = row.sequences[0]
            record = {"prompt": first.text[: _prompt_end(first)], "length": first.prompt_length}
        for name, sequence in zip(self._completion_names, row.sequences, strict=False):
            record[name] = sequence.text[_prompt_end(sequence) :]
            record[f"{name}Length"] = len(sequence.tokens) - sequence.prompt_length
            record[f"{name}Learned"] = [text for text, in_loss in _spans(sequence) if in_loss]
        record |= extra_fields
        if row.dropped:
            record["dropped"] = row.dropped
        if row.truncated:
            record["truncated"] = row.truncated
        reserved = {*record, "dropped", "truncated"}
        for name, value in self.columns(row).items():
            record[f"columns.{name}" if name in reserved else name] = value
        return record

    def columns(self, row: TokenizedRow) -> Json:
        """Returns the columns that are not in the text. Of the two names that rewards get one under, one is shown."""
        values = row.row
        shown: Json = {}
        for key, names in self._columns_by_key.items():
            if key not in self._row_tokenizer.roles.rendered:
                display_name = next((name for name in names if not _has_plain_case(name)), key)
                shown[display_name] = values[key]
            # Two columns may differ only in their names' case, and still have values of their own.
            shown |= {name: values[name] for name in names if values[name] not in (None, values[key])}
        for name, value in shown.items():
            if isinstance(value, dict | list):
                shown[name] = without_columnar_artifacts(value)
        return {name: _as_json(value) for name, value in sorted(shown.items())}

    def _lengths_of(self, row: TokenizedRow) -> dict[str, int]:
        lengths = {"prompt": row.sequences[0].prompt_length}
        for name, sequence in zip(self._completion_names, row.sequences, strict=False):
            lengths[f"with {name}"] = len(sequence.tokens)
            lengths[f"learned of {name}"] = sum(sequence.loss_mask)
        return lengths


def previews(spec: TrainingSpec, fields: list[str]) -> dict[str, DataPreview]:
    """Returns a preview of the data set at each field. Relative paths start from the current folder."""
    logging.getLogger(Findings.__module__).addHandler(logging.NullHandler())  # The plugin prints each problem itself.
    findings = Findings()
    data_checks = DataChecks(spec, CodeSnapshot(), findings, None)
    for field in fields:
        data_checks.read(lambda _: None, field)
    findings.raise_if_any()  # At once, since transformers takes seconds to import.
    model = findings.check("spec.model.name", lambda: _read_chat_and_context_length(spec))
    findings.raise_if_any()
    assert model, "or a check has failed"
    chat, context_length = model
    max_rows = {field: data_set.max_rows for field, data_set in spec.data.sets.items() if isinstance(data_set, EvalSet)}
    return {
        field: DataPreview(data_checks.row_tokenizer(field, chat, context_length), max_rows.get(field))
        for field in fields
    }


def _read_chat_and_context_length(spec: TrainingSpec) -> tuple[ChatRenderer, int | None]:
    from nrl_trainer.models import pretrained

    path = pretrained.fetch(spec.model, weights=False)
    config = pretrained.read_config(spec.model, path) if Path(path, "config.json").is_file() else None
    tokenizer = pretrained.read_tokenizer(spec.model, path)
    tokenizer = custom_template.with_custom_template(tokenizer, spec.model, CodeSnapshot())
    chat = ChatRenderer(spec.data, tokenizer, pretrained.declared_stop_tokens(path, config, tokenizer))
    return chat, (pretrained.context_length(config) if config else None)


def _prompt_end(sequence: TokenizedSequence) -> int:
    """Returns the index in the text at which the prompt ends."""
    if not any(sequence.loss_mask):
        return len(sequence.text)
    return sequence.offsets[sequence.prompt_length - 1][1]


def _spans(sequence: TokenizedSequence) -> list[Span]:
    spans = []
    start = 0
    num_tokens = 0
    for in_loss, flags in groupby(sequence.loss_mask):
        num_tokens += len(list(flags))
        is_last = num_tokens == len(sequence.loss_mask)
        end = len(sequence.text) if is_last else sequence.offsets[num_tokens - 1][1]
        spans.append((sequence.text[start:end], in_loss))
        start = end
    return spans or [(sequence.text, False)]


def _has_plain_case(name: str) -> bool:
    """Whether the name's case is only a way to write a header, as in `Level` and `ID`, and unlike in `testCases`."""
    bare = name.strip()
    return bare in (bare.lower(), bare.upper(), bare.title(), bare.capitalize())


def _as_json(value: Any) -> Any:
    """Converts a value to JSON's types, for people to read."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
