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
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat import custom_template
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.table import column_key
from nrl_trainer.data.tokenization import RowTokenizer, TokenizedRow, TokenizedSequence
from nrl_trainer.data.validation import ValidationResult, tokenize_in_order
from nrl_trainer.data.values import without_columnar_artifacts
from nrl_trainer.preflight import findings
from nrl_trainer.preflight.data import DataChecks

_SIDES = {"prompts": (), "demonstrations": ("reply",), "pairs": ("chosen", "rejected")}


class DataPreview:
    """Of one set. Its figures cover the rows that have been gone through."""

    def __init__(self, encoder: RowTokenizer, most: int | None) -> None:
        self._encoder = encoder
        self._most = most
        self._names: dict[str, list[str]] = {}  # By their forms in lower case.
        for name in encoder.table.columns:
            self._names.setdefault(column_key(name), []).append(name)
        self.survey = ValidationResult()
        self.lengths: dict[str, Counter[int]] = {}  # Of the kept rows.
        self.first_dropped: dict[str, str] = {}  # For each reason, where.

    def __iter__(self) -> Iterator[TokenizedRow]:
        for row in tokenize_in_order(self._encoder, self._most):
            self.survey.add(row)
            if not row.dropped:
                for name, length in self._lengths(row).items():
                    self.lengths.setdefault(name, Counter())[length] += 1
            elif row.dropped not in self.first_dropped:
                self.first_dropped[row.dropped] = self.where(row)
            yield row

    def require_rows(self) -> None:
        self.survey.require_rows(self._encoder)

    def warnings(self) -> list[str]:
        return self.survey.warning_lines(self._encoder)

    def where(self, row: TokenizedRow) -> str:
        return self._encoder.table.locate(row.index)

    def pieces(self, row: TokenizedRow) -> dict[str, list[tuple[str, bool]]]:
        """Each side's text, in pieces that are learned or not."""
        names = _SIDES[self._encoder.roles.use] or ("prompt",)
        return {name: _pieces(side) for name, side in zip(names, row.sequences, strict=False)}

    def record(self, row: TokenizedRow, more: Json) -> Json:
        """It says nothing of the file, so the same rows saved in two ways give the same records."""
        ours: Json = {"prompt": "", "length": 0}
        sequences = dict(zip(_SIDES[self._encoder.roles.use], row.sequences, strict=False))
        if row.sequences:
            ours = {
                "prompt": row.sequences[0].text[: _start(row.sequences[0])],
                "length": row.sequences[0].prompt_length,
            }
        for name, side in sequences.items():
            ours[name] = side.text[_start(side) :]
            ours[f"{name}Length"] = len(side.tokens) - side.prompt_length
            ours[f"{name}Learned"] = [text for text, learned in _pieces(side) if learned]
        ours |= more | {key: value for key, value in (("dropped", row.dropped), ("truncated", row.truncated)) if value}
        taken = {*ours, "dropped", "truncated"}
        return ours | {f"columns.{key}" if key in taken else key: value for key, value in self.columns(row).items()}

    def columns(self, row: TokenizedRow) -> Json:
        """Those that are not in the text. Of the two names that rewards get a column under, one is shown."""
        found: Json = {}
        for alias, names in self._names.items():
            shown = next((name for name in names if not _plain_case(name)), alias)
            others = {name: row.row[name] for name in names if row.row[name] not in (None, row.row[alias])}
            found |= ({} if alias in self._encoder.roles.rendered else {shown: row.row[alias]}) | others
        nested = {
            name: without_columnar_artifacts(value) for name, value in found.items() if isinstance(value, dict | list)
        }
        return {name: _plain(value) for name, value in sorted((found | nested).items())}

    def _lengths(self, row: TokenizedRow) -> dict[str, int]:
        sequences = zip(_SIDES[self._encoder.roles.use], row.sequences, strict=False)
        found = {"prompt": row.sequences[0].prompt_length}
        for name, side in sequences:
            found |= {f"with {name}": len(side.tokens), f"learned of {name}": sum(side.loss_mask)}
        return found


def previews(spec: TrainingSpec, fields: list[str]) -> dict[str, DataPreview]:
    """Paths start from the current folder."""
    logging.getLogger(findings.__name__).addHandler(logging.NullHandler())  # The plugin prints each problem itself.
    found = findings.Findings()
    parts = DataChecks(spec, CodeSnapshot(), found, None)
    for field in fields:
        parts.read(lambda _: None, field)
    found.raise_if_any()  # At once, since transformers takes seconds to import.
    model = found.check("spec.model.name", lambda: _model(spec))
    found.raise_if_any()
    assert model, "or a check has failed"
    (chat, context) = model
    sets = spec.data.sets
    most = {field: each.max_rows for field, each in sets.items() if isinstance(each, EvalSet)}
    return {field: DataPreview(parts.encoder(field, chat, context), most.get(field)) for field in fields}


def _model(spec: TrainingSpec) -> tuple[ChatRenderer, int | None]:
    """Its chat template and its context."""
    from nrl_trainer.models import pretrained

    path = pretrained.fetch(spec.model, weights=False)
    config = pretrained.read_config(spec.model, path) if Path(path, "config.json").is_file() else None
    tokenizer = custom_template.with_custom_template(
        pretrained.read_tokenizer(spec.model, path), spec.model, CodeSnapshot()
    )
    chat = ChatRenderer(spec.data, tokenizer, pretrained.declared_stop_tokens(path, config, tokenizer))
    return chat, pretrained.context_length(config) if config else None


def _start(side: TokenizedSequence) -> int:
    """Where the prompt ends in the text."""
    return side.offsets[side.prompt_length - 1][1] if True in side.loss_mask else len(side.text)


def _pieces(side: TokenizedSequence) -> list[tuple[str, bool]]:
    pieces = []
    start = 0
    count = 0
    for learned, run in groupby(side.loss_mask):
        count += len(list(run))
        end = side.offsets[count - 1][1] if count < len(side.loss_mask) else len(side.text)
        pieces.append((side.text[start:end], learned))
        start = end
    return pieces or [(side.text, False)]


def _plain_case(name: str) -> bool:
    """`Level` and `ID` are ways to write a header, while the case of `testCases` is part of the name."""
    return (bare := name.strip()) in (bare.lower(), bare.upper(), bare.title(), bare.capitalize())


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
