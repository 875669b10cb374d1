"""The one way into a run directory, which is the stored format of a run."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from pydantic import ValidationError

from nrl_api import places, yaml_text
from nrl_api.base import Json
from nrl_api.checkpoints import Shelf
from nrl_api.errors import UserError
from nrl_api.stored import RunRecord, require_known_format

Row = dict[str, float]
_BEFORE_THE_RECORD = {"logs", "code", "cache", "attempt", f"attempt{places.UNFINISHED}", f"run.yaml{places.UNFINISHED}"}


def log_path(directory: str, attempt: int) -> str:
    return f"{directory}/logs/attempt-{attempt}.log"


class Superseded(Exception):
    """This process was given up for lost, and lives on."""


class RunDirectory:
    def __init__(self, path: Path | str) -> None:
        self.path = places.place(path) if isinstance(path, str) else path
        self.model = self.path / "model"
        self.model_files = self.path / "model-files"  # The config and the tokenizer, which a checkpoint lacks.
        self.reported_checkpoints = self.path / "checkpoints.json"  # An entrypoint's, which may be anywhere.
        self.code = self.path / "code"
        self.sync = self.path / "sync"  # Weights on their way to the engines; no part of the stored format.
        self.checkpoints = Shelf(self.path / "checkpoints")
        self.evaluations_file = self.path / "evaluations.jsonl"
        self.cache = self.path / "cache"  # What a pass over the data found; no part of the stored format.
        self._record = self.path / "run.yaml"
        self._writer = self.path / "attempt"
        self.metrics_file = self.path / "metrics.jsonl"
        self._samples = self.path / "samples"

    def record(self) -> RunRecord | None:
        try:
            document = yaml.safe_load(places.read(self._record))
            require_known_format(document, self._record)
            return RunRecord.model_validate(document)
        except FileNotFoundError:
            return None
        except (yaml.YAMLError, ValidationError):
            raise UserError(f"{self._record} is damaged, or was not written by nrl") from None

    def require_owner(self, name: str, uid: str | None) -> None:
        """Refuses a folder that holds another run, or files that no run wrote."""
        if record := self.record():
            if (record.name, record.uid) != (name, uid):
                owner = f"{record.name} (UID {record.uid})" if record.uid else record.name
                raise UserError(f"{self.path} belongs to the run {owner}; choose another folder")
        elif set(places.names(self.path)) - _BEFORE_THE_RECORD:
            raise UserError(f"{self.path} holds files but no run.yaml; choose an empty or a new folder")

    def write_record(self, record: RunRecord) -> None:
        places.replace(self._record, yaml_text.dump(record.document()).encode())

    def take_over(self, attempt: int) -> None:
        """From now on no earlier attempt writes here, not even one on a node that was only cut off."""
        self.require_turn(attempt)
        places.replace(self._writer, f"{attempt}\n".encode())

    def require_turn(self, attempt: int) -> None:
        if (newest := self._newest_writer()) > attempt:
            raise Superseded(f"attempt {newest} has taken over {self.path}")

    def _newest_writer(self) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int(places.read(self._writer))
        return 0

    def log(self, attempt: int) -> Path:
        return places.place(log_path(str(self.path), attempt))

    def stacks(self, attempt: int) -> Path:
        return self.path / "logs" / f"attempt-{attempt}-stacks.txt"

    def traces(self, step: int) -> Path:
        return self.path / "traces" / f"step-{step}"

    def next_attempt(self) -> int:
        return max([self._newest_writer(), *_numbered(self.path / "logs", r"attempt-(\d+)\.log")]) + 1

    def metrics(self) -> list[Row]:
        """Every finished step."""
        return _rows(self.metrics_file)

    def evaluations(self) -> list[Row]:
        return _rows(self.evaluations_file)

    def write_evaluations(self, rows: Sequence[Row]) -> None:
        if rows:
            places.replace(self.evaluations_file, _lines(rows))
        else:
            places.remove(self.evaluations_file)

    def add_metrics(self, *rows: Row) -> None:
        places.append(self.metrics_file, _lines(rows))
        places.flush(self.metrics_file)

    def write_metrics(self, rows: Iterable[Row]) -> None:
        places.replace(self.metrics_file, _lines(rows))

    def write_samples(self, step: int, samples: Iterable[Json]) -> None:
        places.make_folder(self._samples)
        with places.as_os_errors(self._samples):
            (self._samples / f"step-{step}.jsonl").write_bytes(_lines(samples))

    def rewind(self, step: int) -> list[Row]:
        """Forgets what came after `step`, since those steps will be taken again. Returns the metrics that stay."""
        kept = [row for row in self.metrics() if row["step"] <= step]
        self.write_metrics(kept)
        self.write_evaluations([row for row in self.evaluations() if row["step"] <= step])
        for number, path in _numbered(self._samples, r"step-(\d+)\.jsonl").items():
            if number > step:
                places.remove(path)
        return kept

    def clear_unfinished(self) -> None:
        self.checkpoints.clear_unfinished()
        for name in places.names(self.path):
            if name == self.sync.name or re.fullmatch(rf"model\.\d+\{places.UNFINISHED}", name):
                places.remove(self.path / name)

    @contextmanager
    def new_model(self, step: int, attempt: int) -> Iterator[Path]:
        """A folder to fill. It counts once `run.yaml` names its step."""
        draft = places.draft_of(self.model, attempt)
        if not places.on_disk(draft):
            self._note_export(None)
        places.remove(draft)
        places.make_folder(draft)
        try:
            yield draft
            self.require_turn(attempt)
            places.publish(draft, self.model)
        except OSError:
            with suppress(OSError):
                places.remove(draft)
            raise
        self._note_export(step)

    def exported_step(self) -> int | None:
        record = self.record()
        return record.exported_step if record and places.names(self.model) else None

    def _note_export(self, step: int | None) -> None:
        if record := self.record():
            self.write_record(record.model_copy(update={"exported_step": step}))


def _rows(file: Path) -> list[Row]:
    """A last line that a crash cut short is no row."""
    try:
        lines = places.read(file).split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise UserError(f"{file}:{number}: not valid JSON; mend or remove the line") from None
    return rows


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    return {int(match[1]): folder / name for name in places.names(folder) if (match := re.fullmatch(pattern, name))}


def _lines(rows: Iterable[Mapping[str, object]]) -> bytes:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()
