"""The one way into a run directory, which is the stored format of a run."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import yaml
from pydantic import Field, ValidationError

from nrl_api import yaml_text
from nrl_api.base import Json, Record
from nrl_api.errors import UserError
from nrl_api.status import Checkpoint

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_UNFINISHED = ".partial"


class RunRecord(Record):
    """`run.yaml`."""

    format_version: int
    name: str
    uid: str | None = None
    spec: Json
    versions: dict[str, str]
    fingerprints: dict[str, str]
    exported_step: int | None = None


class Manifest(Record):
    """A checkpoint's `manifest.json`."""

    format_version: int
    step: int
    cursor: int = Field(description="Prompts taken from the data so far.")
    files: dict[str, int] = Field(description="The size of every other file.")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.sync = path / "sync"  # Weights on their way to the engines; no part of the stored format.
        self._record = path / "run.yaml"
        self._metrics = path / "metrics.jsonl"
        self._checkpoints = path / "checkpoints"
        self._samples = path / "samples"

    def record(self) -> RunRecord | None:
        try:
            document = yaml.safe_load(self._record.read_bytes())
            self._require_known_format(document, self._record)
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
        elif self.path.exists() and {entry.name for entry in self.path.iterdir()} - {"logs", f"run.yaml{_UNFINISHED}"}:
            raise UserError(f"{self.path} holds files but no run.yaml; choose an empty or a new folder")

    def write_record(self, record: RunRecord) -> None:
        _replace(self._record, yaml_text.dump(record.document()))

    def log(self, attempt: int) -> Path:
        return self.path / "logs" / f"attempt-{attempt}.log"

    def next_attempt(self) -> int:
        return max(_numbered(self.path / "logs", r"attempt-(\d+)\.log"), default=0) + 1

    def metrics(self) -> list[dict[str, float]]:
        """Every finished step. A last line that a crash cut short is no step."""
        if not self._metrics.exists():
            return []
        rows = []
        for number, line in enumerate(self._metrics.read_bytes().split(b"\n")[:-1], 1):
            try:
                rows.append(json.loads(line))
            except ValueError:
                raise UserError(f"{self._metrics}:{number}: not valid JSON; mend or remove the line") from None
        return rows

    def add_step(self, step: int, metrics: Mapping[str, float], samples: Iterable[Json]) -> None:
        self._samples.mkdir(exist_ok=True)
        (self._samples / f"step-{step}.jsonl").write_text(_lines(samples), encoding="utf-8")
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_lines([{"step": step, **metrics}]))
        _sync(self._metrics)

    def rewind(self, step: int) -> None:
        """Forgets what came after `step`, since those steps will be taken again."""
        _replace(self._metrics, _lines(row for row in self.metrics() if row["step"] <= step))
        for number, path in _numbered(self._samples, r"step-(\d+)\.jsonl").items():
            if number > step:
                path.unlink()
        for path in [*self._checkpoints.glob(f"*{_UNFINISHED}"), *filter(Path.exists, [self.sync])]:
            shutil.rmtree(path)

    def checkpoints(self) -> list[Checkpoint]:
        """The whole ones, newest first."""
        found = sorted(_numbered(self._checkpoints, r"step-(\d+)").items(), reverse=True)
        return [Checkpoint(step=step, path=str(path)) for step, path in found if self.manifest(step)]

    def manifest(self, step: int) -> Manifest | None:
        """None unless the checkpoint is whole."""
        folder = self._checkpoints / f"step-{step}"
        try:
            document = json.loads((folder / _MANIFEST).read_bytes())
            self._require_known_format(document, folder)
            manifest = Manifest.model_validate(document)
            whole = all((folder / name).stat().st_size == size for name, size in manifest.files.items())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return manifest if whole and manifest.step == step else None

    @contextmanager
    def new_checkpoint(self, step: int, cursor: int) -> Iterator[Path]:
        with _staged(self._checkpoints / f"step-{step}") as folder:
            yield folder
            sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
            manifest = Manifest(format_version=FORMAT_VERSION, step=step, cursor=cursor, files=sizes)
            (folder / _MANIFEST).write_text(json.dumps(manifest.document()))

    def prune(self, keep: int) -> None:
        for checkpoint in self.checkpoints()[keep:]:
            # Renamed first, so that the next start finishes a removal that was cut short.
            shutil.rmtree(Path(checkpoint.path).rename(checkpoint.path + _UNFINISHED))

    @contextmanager
    def new_model(self, step: int) -> Iterator[Path]:
        with _staged(self.model) as folder:
            yield folder
        if record := self.record():
            self.write_record(record.model_copy(update={"exported_step": step}))

    def exported_step(self) -> int | None:
        record = self.record()
        return record.exported_step if record and self.model.exists() else None

    @staticmethod
    def _require_known_format(document: object, path: Path) -> None:
        version = document.get("formatVersion") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, but this nrl reads up to {FORMAT_VERSION}; upgrade nrl")


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    return {int(match[1]): path for path in folder.glob("*") if (match := re.fullmatch(pattern, path.name))}


def _lines(rows: Iterable[Mapping[str, object]]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + _UNFINISHED)
    draft.write_text(text, encoding="utf-8")
    _sync(draft)
    draft.replace(path)


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `target` once all of it is on the disk."""
    draft = target.with_name(target.name + _UNFINISHED)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    if target.exists():
        shutil.rmtree(target)
    draft.rename(target)
    _sync(target.parent)
