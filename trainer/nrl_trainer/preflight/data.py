"""Reads as much of a run's data as can be read, and checks each set by itself."""

import hashlib
import logging
from collections.abc import Callable, Collection
from contextlib import chdir, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError
from nrl_api.spec.data import DataSet, EvalSet
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.columns.roles import ColumnFinder, ColumnRoles, DataUse
from nrl_trainer.data.conversations.images import with_image_fingerprints
from nrl_trainer.data.conversations.row_parser import parse_row
from nrl_trainer.data.dataset import DataSets, KeptRows, RowMixture, RowSource, as_example, as_prompt
from nrl_trainer.data.readers import sources
from nrl_trainer.data.row_view import ANSWER, is_verl, with_standard_columns
from nrl_trainer.data.table import Table, canonical_bytes
from nrl_trainer.data.token_limits import TokenLimits
from nrl_trainer.data.tokenization import RowTokenizer, locating_errors
from nrl_trainer.data.validation import validate
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.rewards.code.row_tests import showing_first_test

log = logging.getLogger(__name__)
_NO_IMAGES_ON_MEGATRON = "it has images, and megatron trains only on text; set spec.training.backend to fsdp"
_NO_IMAGES_FOR_TEACHERS = "it has images, and a teacher reads only text; remove the row, or the teacher"


class DataChecks:
    """Checks the data sets in two stages: `read` needs only their files, and `render` the tokenizer too.

    Sets go by their fields under `spec.data`. One that cannot be read is left out.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        code_snapshot: CodeSnapshot,
        findings: Findings,
        cache: Path | None,
        hub: HubClient | None = None,
    ) -> None:
        self._hub = hub
        self._spec = spec
        self._code_snapshot = code_snapshot
        self._findings = findings
        self._cache = cache
        self._generated_for_training: set[bytes] = set()
        self._roles: dict[str, ColumnRoles] = {}
        self.tables: dict[str, Table] = {}  # With the columns that rewards get.
        self.answer_columns: dict[str, str | None] = {}  # In those tables. None also where it is mistyped.
        self.disk_bytes = 0  # What reading them has written to disk.

    def read(self, set_message: Callable[[str], None], only: str | None = None) -> None:
        """Reads every set, or `only` the one at that field, and finds what each column is for."""
        for field, source in self._spec.data.sets.items():
            if only in (None, field):
                set_message(f"Reading the data {source.path}")
                self._findings.check(f"spec.data.{field}", partial(self._read_set, field, source))

    def render(
        self, tokenizer: Any, context_length: int | None, declared_stop_tokens: Collection[int] = ()
    ) -> DataSets | None:
        """Returns the run's data, or None if a check has failed.

        It tokenizes every row once, so that a bad one shows before training and not in its tenth hour.
        """
        data = self._spec.data
        check = self._findings.check
        chat = None
        if tokenizer is not None:
            chat = check("spec.data", lambda: ChatRenderer(data, tokenizer, declared_stop_tokens))
        rows_by_field: dict[str, RowSource[Any]] = {}
        for field in self._roles:
            if chat and (
                rows := check(f"spec.data.{field}", partial(self._validated_rows, field, chat, context_length))
            ):
                rows_by_field[field] = rows
            else:
                check(f"spec.data.{field}", partial(self._require_parseable_rows, field))
        if not chat or len(rows_by_field) < len(data.sets):
            return None
        training_rows = rows_by_field.get("train")
        if data.mixture:
            mixed = [rows_by_field[f"mixture[{index}]"] for index in range(len(data.mixture))]
            training_rows = RowMixture(mixed, [source.weight for source in data.mixture])
        eval_sets = {eval_set.name: rows_by_field[f"eval[{index}]"] for index, eval_set in enumerate(data.eval or ())}
        online = self._spec.algorithm.is_online
        training_fields = [field for field, source in data.sets.items() if not isinstance(source, EvalSet)]
        return DataSets(
            chat=chat,
            prompts=training_rows if online else None,
            examples=None if online else training_rows,
            warm_up=rows_by_field.get("warmUp"),
            expert=rows_by_field.get("expert"),
            eval_prompts=eval_sets if online else {},
            eval_examples={} if online else eval_sets,
            fingerprint=self._fingerprint(training_fields),
            eval_fingerprint=self._fingerprint([field for field in data.sets if field not in training_fields]),
        )

    def _fingerprint(self, fields: list[str]) -> str:
        fingerprints = [(field, self.tables[field].fingerprint) for field in fields]
        return hashlib.sha256(repr(fingerprints).encode()).hexdigest()

    def row_tokenizer(self, field: str, chat: ChatRenderer, context_length: int | None) -> RowTokenizer:
        """Returns what turns the rows of a set that has been read into tokens."""
        roles = self._roles[field]
        prefix = self._spec.data.reply_prefix if roles.use == "prompts" else None
        limits = TokenLimits.of(self._spec, field, roles.use, context_length)
        image_refusal = _NO_IMAGES_ON_MEGATRON if self._spec.training.backend == "megatron" else None
        if roles.use == "prompts" and self._spec.teacher_of(field):
            image_refusal = _NO_IMAGES_FOR_TEACHERS
        return RowTokenizer(self.tables[field], roles, field, chat, limits, prefix or "", image_refusal)

    def _read_set(self, field: str, source: DataSet) -> None:
        code = self._code_snapshot
        with chdir(code.workdir) if source.row_function and code.workdir else nullcontext():
            table = sources.read(source, field, code.copy_of(source), self._cache, self._hub, code.project)
        if source.row_function:
            self._warn_of_trained_rows(field, source, table)
        if not len(table.rows):
            raise UserError(f"spec.data.{field}.path: {source.path} has no rows")
        self.disk_bytes += table.disk_bytes
        use = self._use_of(field)
        if use == "prompts":
            source = showing_first_test(source, table, self._spec)
        finder = ColumnFinder(source, table.columns, field, verl=is_verl(table))
        roles = self._findings.check(f"spec.data.{field}", lambda: finder.roles(use))
        answer = self._findings.check(f"spec.data.{field}", finder.answer) if use == "prompts" else None
        table = with_standard_columns(table, answer, roles)
        self.tables[field] = table
        has_answers = use == "prompts" and ANSWER in table.columns and (answer or not source.columns.answer)
        self.answer_columns[field] = ANSWER if has_answers else None
        if roles and roles.prompt_template:
            roles.prompt_template.require_keys(table, f"spec.data.{field}.promptTemplate")
        if roles:
            self._roles[field] = replace(roles, answer=answer)

    def _warn_of_trained_rows(self, field: str, source: DataSet, table: Table) -> None:
        """A function may make the same row of two numbers. Evaluation sets are read after all others."""
        rows = map(canonical_bytes, table.rows)
        if not isinstance(source, EvalSet):
            self._generated_for_training.update(rows)
        elif num_trained := sum(row in self._generated_for_training for row in rows):
            log.warning("data.%s: %d of its %d rows are also rows to train on", field, num_trained, len(table.rows))

    def _use_of(self, field: str) -> DataUse:
        algorithm = self._spec.algorithm
        if field in ("warmUp", "expert") or algorithm.name == "sft":
            return "demonstrations"
        return "prompts" if algorithm.is_online else "pairs"

    def _validated_rows(self, field: str, chat: ChatRenderer, context_length: int | None) -> RowSource[Any]:
        if chat.processor:
            self.tables[field] = with_image_fingerprints(self.tables[field], self._roles[field], field)
        source = self._spec.data.sets[field]
        row_tokenizer = self.row_tokenizer(field, chat, context_length)
        max_rows = source.max_rows if isinstance(source, EvalSet) else None
        keeps_order = isinstance(source, EvalSet) or self._spec.data.shuffle is False
        seed = None if keeps_order else self._spec.training.seed
        validation = validate(row_tokenizer, max_rows, self._cache)
        log.info("data.%s: %s", field, validation)
        for warning in validation.warning_lines(row_tokenizer):
            log.warning("data.%s: %s", field, warning)
        convert = as_prompt if row_tokenizer.roles.use == "prompts" else as_example
        return KeptRows(row_tokenizer, validation, convert, seed)

    def _require_parseable_rows(self, field: str) -> None:
        """Checks the rows as far as that is possible without a tokenizer."""
        table = self.tables[field]
        source = self._spec.data.sets[field]
        max_rows = source.max_rows if isinstance(source, EvalSet) else None
        for index, row in zip(range(max_rows or len(table.rows)), table.rows, strict=False):
            with locating_errors(table, index):
                parse_row(row, self._roles[field], field, has_template=True)
