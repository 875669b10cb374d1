"""The one way into a run directory, which is the stored format of a run.

run.yaml         whose run it is, its spec and its history
attempt          the number of the newest attempt, which fences off all earlier ones
metrics.jsonl    a row for each step, as evaluations.jsonl has one for each evaluation
checkpoints/     see `CheckpointStore`, whose `commit` makes a checkpoint count
model/           the exported weights
rollouts/        a row for each completion; see `rollouts.py`
source.json      the checkpoint that `model.fromRun` came to, which may have been converted into base-model/
samples/, logs/, traces/, code/
.nrl/            receipts, and nrl's own copies of the files whose names a user's program might take
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import yaml
from pydantic import ValidationError

from nrl_api.errors import UserError
from nrl_api.schema import yaml_text
from nrl_api.schema.base import Json
from nrl_api.storage import fs, receipt_migration
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.checkpoints import CheckpointStore
from nrl_api.storage.model_export import ModelFolder
from nrl_api.storage.ownership import PRIVATE, ForeignFileError, OwnedFiles
from nrl_api.storage.records import RunRecord, SourceRecord, require_known_format

Row = dict[str, float]
# What an attempt may have left before it wrote `run.yaml`.
_BEFORE_THE_RECORD = {
    PRIVATE,
    "logs",
    "code",
    "cache",
    "source.json",
    "base-model",
    "attempt",
    f"attempt{fs.PARTIAL_SUFFIX}",
    f"run.yaml{fs.PARTIAL_SUFFIX}",
}
_ROWS_PER_APPEND = 2000
_MAX_ROW_BYTES = 2**20


def log_path(directory: str, attempt: int) -> str:
    return f"{directory}/logs/attempt-{attempt}.log"


class Superseded(Exception):
    """A later attempt has taken over the run directory, because this process was given up for lost."""


class RunDirectory:
    """The files of one run, on a disk or in an object store."""

    def __init__(self, path: Path | str) -> None:
        self.path = fs.to_path(path) if isinstance(path, str) else path
        self.owned = OwnedFiles(self.path)
        self.model = self.path / "model"
        self.model_files = self.path / "model-files"  # The config and the tokenizer, which a checkpoint lacks.
        self.base_model = self.path / "base-model"
        self._source = self.path / "source.json"
        self.reported_checkpoints = self.path / "checkpoints.json"  # An entrypoint's, which may be anywhere.
        self.code = self.path / "code"
        self.sync = self.path / "sync"  # Weights on their way to the engines; no part of the stored format.
        self.checkpoints = CheckpointStore(self.path / "checkpoints")
        self.evaluations_file = self.path / "evaluations.jsonl"
        self.cache = self.path / "cache"  # What a pass over the data found; no part of the stored format.
        self._record = self.path / "run.yaml"
        self._attempt_file = self.path / "attempt"
        self.metrics_file = self.path / "metrics.jsonl"
        self.rollouts = self.path / "rollouts"
        self._samples = self.path / "samples"

    def record(self) -> RunRecord | None:
        """Returns the contents of `run.yaml`, or None before it is first written."""
        try:
            record = self._parse_record(self._read(self._record))
            return self._restored_record(record) or record
        except FileNotFoundError:
            return None

    def _parse_record(self, data: bytes) -> RunRecord:
        try:
            document = yaml.safe_load(data)
            require_known_format(document, self._record)
            return RunRecord.model_validate(document)
        except (yaml.YAMLError, ValidationError):
            raise UserError(f"{self._record} is damaged, or was not written by nrl") from None

    def _restored_record(self, private: RunRecord) -> RunRecord | None:
        """Returns the visible record, if it is this run's and came from a backup or a release without receipts."""
        if private.spec.get("entrypoint") or self.owned.owns(self._record):
            return None
        with suppress(UserError, FileNotFoundError, IsADirectoryError):
            visible = self._parse_record(fs.read(self._record))
            if (visible.name, visible.uid) == (private.name, private.uid):
                return visible
        return None

    def require_owner(self, name: str, uid: str | None) -> None:
        """Refuses a folder that holds another run, or files that no run wrote."""
        if record := self.record():
            if (record.name, record.uid) != (name, uid):
                owner = f"{record.name} (UID {record.uid})" if record.uid else record.name
                raise UserError(f"{self.path} belongs to the run {owner}; choose another folder")
        elif set(fs.names(self.path)) - _BEFORE_THE_RECORD:
            raise UserError(f"{self.path} holds files but no run.yaml; choose an empty or a new folder")

    def write_record(self, record: RunRecord) -> None:
        if self._restored_record(record):  # It was edited during the attempt, and would count over the new one.
            self.owned.adopt_file(self._record)
        self._write(self._record, yaml_text.dump(record.document()).encode())

    def source(self) -> SourceRecord | None:
        """Returns the contents of `source.json`, which only a run with `model.fromRun` has."""
        try:
            return SourceRecord.model_validate_json(fs.read(self._source))
        except FileNotFoundError:
            return None
        except ValidationError:
            raise UserError(f"{self._source} is damaged, or was not written by nrl") from None

    def write_source(self, source: SourceRecord) -> None:
        self.owned.write(self._source, json.dumps(source.document()).encode())

    def forget_source(self) -> None:
        """Removes `source.json`, and then the model that it stood for."""
        self.owned.remove_file(self._source)
        self.owned.remove_folder(self.base_model)

    def take_over(self, attempt: int) -> None:
        """Fences off all earlier attempts, even one that still runs on a node that has only lost its network."""
        self.require_not_superseded(attempt)
        self.forget_stale_copies()
        self.require_not_superseded(attempt)  # Now by the visible file, if its copy was stale.
        if (record := self.record()) and fs.size(self._private_copy(self._record)) is None:
            receipt_migration.adopt(self.path, record)
            self._write(self._record, fs.read(self._record))  # Its private copy says that this is done.
        if not self.owned.is_untouched(self._attempt_file):  # Only nrl writes that file, so the directory was copied.
            self.owned.renew_times(self.model)
        self._write(self._attempt_file, f"{attempt}\n".encode())
        self._clear_interrupted_writes(attempt)

    def _clear_interrupted_writes(self, attempt: int) -> None:
        """Removes the temporary files of earlier attempts. Of this one, only the log is being written so far."""
        self.owned.clear_interrupted_writes()
        logs = OwnedFiles(self.log(attempt).parent)
        for earlier_attempt in range(1, attempt):
            logs.clear_interrupted_writes(f"attempt-{earlier_attempt}[.-]*")
        fs.clear_temporary_files(self.code, "*.tar.gz")
        fs.clear_temporary_files(self.path, "traces/step-*/*.json.gz")

    def forget_stale_copies(self) -> None:
        """Drops what `.nrl/` holds of another run or time, as happens since `rm -r *` and `cp -r *` skip it."""
        private_record = self._private_copy(self._record)
        if fs.size(private_record) is None:
            return
        if fs.size(self._record) is None:
            fs.remove(self.path / PRIVATE)
        elif self._restored_record(self._parse_record(fs.read(private_record))):
            for file in (self.metrics_file, self.evaluations_file):
                if not self.owned.owns(file) and _begins_with_a_row(file):
                    AppendableFile(file).drop_copy()
            fs.remove(self._private_copy(self._attempt_file))
            fs.remove(private_record)  # Last, since without it the directory is adopted again.

    def require_not_superseded(self, attempt: int) -> None:
        """Raises `Superseded` if a later attempt has taken over."""
        if (newest := self._newest_attempt()) > attempt:
            raise Superseded(f"attempt {newest} has taken over {self.path}")

    def _newest_attempt(self) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int(self._read(self._attempt_file))
        return 0

    def log(self, attempt: int) -> Path:
        return fs.to_path(log_path(str(self.path), attempt))

    def stacks(self, attempt: int) -> Path:
        return self.path / "logs" / f"attempt-{attempt}-stacks.txt"

    def write_beside_log(self, file: Path, data: bytes) -> None:
        """Writes a file of `logs/`, which keeps its receipts in that folder."""
        OwnedFiles(file.parent).write(file, data)

    def traces(self, step: int) -> Path:
        return self.path / "traces" / f"step-{step}"

    def next_attempt(self) -> int:
        """Returns the number after that of any attempt which has written here."""
        return max([self._newest_attempt(), *_numbered(self.path / "logs", r"attempt-(\d+)\.log")]) + 1

    def metrics(self) -> list[Row]:
        """Returns a row for every finished step."""
        return [row for _, row in rows_of(AppendableFile(self.metrics_file))]

    def evaluations(self) -> list[Row]:
        return [row for _, row in rows_of(AppendableFile(self.evaluations_file))]

    def add_metrics(self, *rows: Row) -> None:
        append_rows(AppendableFile(self.metrics_file), rows)

    def write_metrics(self, rows: Iterable[Row]) -> None:
        _overwrite_rows(AppendableFile(self.metrics_file), rows)

    def write_evaluations(self, rows: Iterable[Row]) -> None:
        _overwrite_rows(AppendableFile(self.evaluations_file), rows)

    def publish_rows(self, scratch: Path | None = None) -> None:
        """In an object store, joins the segments of each file of rows into one object. An attempt ends with it."""
        for file in (self.metrics_file, self.evaluations_file):
            AppendableFile(file).publish(scratch)

    def write_samples(self, step: int, samples: Iterable[Json]) -> None:
        self.owned.write(self._samples / f"step-{step}.jsonl", as_lines(samples))

    def checkpoint_paths(self) -> dict[int, str]:
        """Returns the checkpoints that an entrypoint has reported, by step."""
        with suppress(FileNotFoundError):
            if self.owned.owns(self.reported_checkpoints) or fs.size(self._private_copy(self.reported_checkpoints)):
                return {int(step): path for step, path in json.loads(self._read(self.reported_checkpoints)).items()}
        return {}

    def write_checkpoint_paths(self, paths: Mapping[int, str]) -> None:
        self._write(self.reported_checkpoints, json.dumps(paths).encode())

    def accept_repairs(self) -> None:
        """Adopts the files of rows as they are now.

        It is only for our trainer. No program shares its directory, so changed rows are a crash's, or a user's repair.
        """
        for path in (self.metrics_file, self.evaluations_file):
            if fs.on_disk(path) and not AppendableFile(path).has_copy() and self.owned.fingerprints(path):
                self.owned.adopt_file(path)

    def rewind(self, step: int) -> None:
        """Forgets what our trainer recorded after `step`, since those steps will be taken again."""
        self.accept_repairs()
        for path in (self.metrics_file, self.evaluations_file):
            file = AppendableFile(path)
            file.prepare_to_write()
            file.truncate(max((end for end, row in rows_of(file) if row["step"] <= step), default=0))
        for number, path in _numbered(self._samples, r"step-(\d+)\.jsonl").items():
            if number > step:
                self.owned.remove_file(path)

    def discard_after(self, step: int) -> None:
        """Removes the checkpoints after `step`, and the exported model if it is of a later step."""
        self.checkpoints.discard_after(step)
        if (self.exported_step() or 0) > step:
            self.owned.remove_folder(self.model)
            self._record_export(None)

    def clear_unfinished(self) -> None:
        """Removes the checkpoints, exports and weight syncs that an earlier attempt left half done."""
        self.checkpoints.clear_unfinished()
        ModelFolder(self.model).clear_unfinished()
        self.owned.remove_folder(self.sync)

    @contextmanager
    def new_model(self, step: int, attempt: int, small_files: list[str]) -> Iterator[Path]:
        """Yields a folder to fill with weights and with `small_files`. It counts once `run.yaml` names its step."""

        def withdraw_old_model() -> None:
            self.require_not_superseded(attempt)
            self._record_export(None)

        with ModelFolder(self.model).writing(attempt, small_files, withdraw_old_model) as folder:
            yield folder
        self._record_export(step)

    def exported_step(self) -> int | None:
        """Returns the step whose weights are in `model/`, or None if that holds no complete export."""
        record = self.record()
        return record.exported_step if record and fs.names(self.model) else None

    def _record_export(self, step: int | None) -> None:
        if record := self.record():
            self.write_record(record.model_copy(update={"exported_step": step}))

    def _write(self, file: Path, data: bytes) -> None:
        """Writes a record twice: a private copy that nrl goes by, and a visible one, unless a program took its name."""
        fs.replace(self._private_copy(file), data)
        with suppress(ForeignFileError):
            self.owned.write(file, data)
            self.owned.confirm(file, data)

    def _read(self, file: Path) -> bytes:
        """Reads a record's private copy. One whose visible file was removed is gone, whatever became of the copy."""
        if fs.size(file) is not None:
            with suppress(FileNotFoundError):
                return fs.read(self._private_copy(file))
        return fs.read(file)

    def _private_copy(self, file: Path) -> Path:
        return self.path / PRIVATE / file.name


def rows_of(file: AppendableFile, offset: int = 0) -> Iterator[tuple[int, Row]]:
    """Yields each row from `offset` on, together with the offset at which its line ends."""
    for number, line in enumerate(file.lines(offset), 1):
        offset += len(line)
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise UserError(f"{file.path}:{number}: not a JSON object; mend or remove the line")
        yield offset, {sys.intern(name): value for name, value in row.items()}  # Or the names take most of the memory.


def _begins_with_a_row(file: Path) -> bool:
    with suppress(FileNotFoundError, IsADirectoryError, ValueError):
        row = json.loads(fs.read_range(file, 0, min(fs.size(file) or 0, _MAX_ROW_BYTES)).partition(b"\n")[0])
        return isinstance(row, dict) and "step" in row
    return False


def append_rows(file: AppendableFile, rows: Iterable[Row]) -> int:
    """Appends the rows durably, and returns how many bytes that has added."""
    added = 0
    remaining = iter(rows)
    while data := as_lines(islice(remaining, _ROWS_PER_APPEND)):
        file.append(data)
        file.flush()
        added += len(data)
    return added


def _overwrite_rows(file: AppendableFile, rows: Iterable[Row]) -> None:
    file.truncate(0)
    append_rows(file, rows)


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    """Returns the folder's files that match the pattern, by the number in its first group."""
    return {int(match[1]): folder / name for name in fs.names(folder) if (match := re.fullmatch(pattern, name))}


def as_lines(rows: Iterable[Mapping[str, object]]) -> bytes:
    """Returns the rows as JSON Lines."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()
