"""Reads as much of a run's data as can be read, and checks each set by itself."""

import hashlib
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError
from nrl_api.spec.data import DataSet, EvalSet
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.columns.roles import ColumnFinder, ColumnRoles, DataUse
from nrl_trainer.data.conversations.images import with_image_fingerprints
from nrl_trainer.data.conversations.row_parser import parse_row
from nrl_trainer.data.dataset import DataSets, KeptRows, RowMixture, RowSource, as_example, as_prompt
from nrl_trainer.data.readers import sources
from nrl_trainer.data.row_view import ANSWER, is_verl, with_standard_columns
from nrl_trainer.data.table import Table
from nrl_trainer.data.tokenization import LengthLimits, RowTokenizer, locating_errors
from nrl_trainer.data.validation import validate
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight.findings import Findings

log = logging.getLogger(__name__)


class DataChecks:
    """Sets go by their fields under `spec.data`. One that cannot be read is left out."""

    def __init__(
        self,
        spec: TrainingSpec,
        frozen: CodeSnapshot,
        findings: Findings,
        cache: Path | None,
        client: HubClient | None = None,
    ) -> None:
        self._client = client
        self._spec = spec
        self._frozen = frozen
        self._findings = findings
        self._cache = cache
        self._layouts: dict[str, ColumnRoles] = {}
        self.tables: dict[str, Table] = {}  # With the columns that rewards get.
        self.answer_columns: dict[str, str | None] = {}  # In those tables. None also where it is mistyped.
        self.disk_bytes = 0  # What reading them has written to disk.

    def read(self, doing: Callable[[str], None], only: str | None = None) -> None:
        for field, source in self._spec.data.sets.items():
            if only in (None, field):
                doing(f"Reading the data {source.path}")
                self._findings.check(f"spec.data.{field}", partial(self._read, field, source))

    def render(
        self, tokenizer: Any, context: int | None, declared_stop_tokens: Collection[int] = ()
    ) -> DataSets | None:
        """Reads every row once, so that a bad one shows before training and not in its tenth hour."""
        data = self._spec.data
        check = self._findings.check
        chat = (
            None
            if tokenizer is None
            else check("spec.data", lambda: ChatRenderer(data, tokenizer, declared_stop_tokens))
        )
        kept: dict[str, RowSource[Any]] = {}
        for field in self._layouts:
            if chat and (rows := check(f"spec.data.{field}", partial(self._kept, field, chat, context))):
                kept[field] = rows
            else:
                check(f"spec.data.{field}", partial(self._require_shapes, field))
        if not chat or len(kept) < len(data.sets):
            return None
        main = kept.get("train")
        if data.mixture:
            mixed = [kept[f"mixture[{at}]"] for at in range(len(data.mixture))]
            main = RowMixture(mixed, [source.weight for source in data.mixture])
        held_out = {each.name: kept[f"eval[{at}]"] for at, each in enumerate(data.eval or ())}
        online = self._spec.algorithm.is_online
        learned = [field for field, source in data.sets.items() if not isinstance(source, EvalSet)]
        return DataSets(
            chat=chat,
            prompts=main if online else None,
            examples=None if online else main,
            warm_up=kept.get("warmUp"),
            expert=kept.get("expert"),
            eval_prompts=held_out if online else {},
            eval_examples={} if online else held_out,
            fingerprint=self._fingerprint(learned),
            eval_fingerprint=self._fingerprint([field for field in data.sets if field not in learned]),
        )

    def _fingerprint(self, fields: list[str]) -> str:
        return hashlib.sha256(repr([(field, self.tables[field].fingerprint) for field in fields]).encode()).hexdigest()

    def encoder(self, field: str, chat: ChatRenderer, context: int | None) -> RowTokenizer:
        layout = self._layouts[field]
        prefix = self._spec.data.reply_prefix if layout.use == "prompts" else None
        return RowTokenizer(
            self.tables[field], layout, field, chat, LengthLimits.of(self._spec, layout.use, context), prefix or ""
        )

    def _read(self, field: str, source: DataSet) -> None:
        table = sources.read(source, field, self._frozen.copy_of(source), self._cache, self._client)
        if not len(table.rows):
            raise UserError(f"spec.data.{field}.path: {source.path} has no rows")
        self.disk_bytes += table.disk_bytes
        use = self._use(field)
        names = ColumnFinder(source, table.columns, field, verl=is_verl(table))
        layout = self._findings.check(f"spec.data.{field}", lambda: names.roles(use))
        answer = self._findings.check(f"spec.data.{field}", names.answer) if use == "prompts" else None
        self.tables[field] = table = with_standard_columns(table, answer, layout)
        found = use == "prompts" and ANSWER in table.columns and (answer or not source.columns.answer)
        self.answer_columns[field] = ANSWER if found else None
        if layout and layout.prompt_template:
            layout.prompt_template.require_keys(table, f"spec.data.{field}.promptTemplate")
        if layout:
            self._layouts[field] = replace(layout, answer=answer)

    def _use(self, field: str) -> DataUse:
        algorithm = self._spec.algorithm
        if field in ("warmUp", "expert") or algorithm.name == "sft":
            return "demonstrations"
        return "prompts" if algorithm.is_online else "pairs"

    def _kept(self, field: str, chat: ChatRenderer, context: int | None) -> RowSource[Any]:
        if chat.processor:
            self.tables[field] = with_image_fingerprints(self.tables[field], self._layouts[field], field)
        source = self._spec.data.sets[field]
        encoder = self.encoder(field, chat, context)
        most, seed = (source.max_rows, None) if isinstance(source, EvalSet) else (None, self._spec.training.seed)
        found = validate(encoder, most, self._cache)
        log.info("data.%s: %s", field, found)
        for warning in found.warning_lines(encoder):
            log.warning("data.%s: %s", field, warning)
        return KeptRows(encoder, found, as_prompt if encoder.roles.use == "prompts" else as_example, seed)

    def _require_shapes(self, field: str) -> None:
        """What can be said of the rows without a tokenizer."""
        table = self.tables[field]
        source = self._spec.data.sets[field]
        most = source.max_rows if isinstance(source, EvalSet) else None
        for index, row in zip(range(most or len(table.rows)), table.rows, strict=False):
            with locating_errors(table, index):
                parse_row(row, self._layouts[field], field, has_template=True)
