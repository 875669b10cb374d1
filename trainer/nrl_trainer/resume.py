"""Decides where an attempt begins, and refuses to go on from another experiment's weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

from pydantic import JsonValue

from nrl_api import checkpoints, places
from nrl_api.assignment import TrainingAssignment
from nrl_api.base import Json
from nrl_api.checkpoints import Stored
from nrl_api.errors import UserError
from nrl_api.run_directory import Row, RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_api.stored import Beginning, RunRecord

_LIBRARIES = ("torch", "transformers", "ray", "vllm", "megatron-core", "transformer-engine")
_MODEL, _MODEL_FILES = "spec.model", "the files of spec.model"


@dataclass(frozen=True)
class Origin:
    """A checkpoint to begin with."""

    stored: Stored
    foreign: bool = False
    weights_only: bool = False

    @property
    def step(self) -> int:
        return 0 if self.weights_only else self.stored.step

    @property
    def cursor(self) -> int:
        return 0 if self.weights_only else self.stored.manifest.cursor

    @property
    def trained_seconds(self) -> float:
        return 0 if self.foreign else self.stored.manifest.trained_seconds


def origins(directory: RunDirectory, spec: TrainingSpec) -> Iterator[Origin]:
    """The best first. `resumeFrom` is not looked at while the run has a checkpoint of its own."""
    yield from map(Origin, directory.checkpoints.whole())
    if source := spec.resume_from:
        yield Origin(_foreign(source.path), foreign=True, weights_only=source.state == "weights")


def _foreign(location: str) -> Stored:
    other = RunDirectory(places.place(location).absolute())
    if other.record():
        if whole := other.checkpoints.whole():
            return whole[0]
        raise UserError(f"spec.resumeFrom.path: the run in {location} has no whole checkpoint")
    found = checkpoints.read(other.path)
    if isinstance(found, Stored):
        return found
    if other.path.exists():
        raise UserError(f"spec.resumeFrom.path: {location} is no whole checkpoint: {found}")
    beside = [str(each.step) for each in checkpoints.Shelf(other.path.parent).whole()]
    hint = f"; that run has the steps {', '.join(beside[:20])}" if beside else ""
    raise UserError(f"spec.resumeFrom.path: there is no {location}{hint}")


def model_commit(origin: Origin | None, spec: TrainingSpec) -> str | None:
    """The hub commit that the checkpoint descends from, since a branch may have moved."""
    before = origin.stored.manifest.identity.get(_MODEL, {}) if origin else {}
    same = (before.get("name"), before.get("revision")) == (spec.model.name, spec.model.revision)
    return origin.stored.manifest.model_commit if origin and same else None


def identity(spec: TrainingSpec, model_files: str, rows: str) -> Json:
    """The data counts by its rows, so that a file may move."""
    data = spec.data.document()
    return {
        _MODEL: spec.model.document(),
        _MODEL_FILES: model_files,
        "spec.algorithm.name": spec.algorithm.name,
        "spec.data": data | {"train": {key: value for key, value in data["train"].items() if key != "path"}},
        "the rows of spec.data.train": rows,
    }


def require_fit(origin: Origin, now: Json, steps: int) -> None:
    then, folder = origin.stored.manifest.identity, origin.stored.folder
    names = [_MODEL_FILES] if origin.weights_only else [name for name in now if not (origin.foreign and name == _MODEL)]
    if changed := [name for name in names if now[name] != then.get(name)]:
        way_out = "change it back to resume, or use a new run directory"
        if origin.foreign:
            way_out = "name the same model" if _MODEL_FILES in changed else "set spec.resumeFrom.state: weights"
        raise UserError(f"{' and '.join(changed)} changed since {folder} was trained; {way_out}")
    if steps < origin.step:
        raise UserError(f"spec.training.steps: the run is at step {origin.step} already; ask for at least that many")


def first_intact(directory: RunDirectory, spec: TrainingSpec, check: Callable[[Stored], list[str]]) -> Origin | None:
    """`check` names the files that do not match their checksums."""
    for origin in origins(directory, spec):
        if not (files := check(origin.stored)):
            return origin
        reason = f"{files[0]} does not match its checksum"
        if origin.foreign:
            raise UserError(f"spec.resumeFrom.path: {origin.stored.folder} is damaged: {reason}; name an earlier one")
        origin.stored.mark_damaged(reason)
    return None


def damage_warning(directory: RunDirectory, step: int) -> str | None:
    """For checkpoints that are newer than the one that the attempt begins with."""
    passed = [f"step {at} ({why})" for at, why in directory.checkpoints.survey().items() if at > step]
    if not passed:
        return None
    return f"Passed over the damaged checkpoint of {', '.join(passed[:3])}, and went back to step {step}"


def claim(directory: RunDirectory, assignment: TrainingAssignment, fingerprints: dict[str, str]) -> RunRecord:
    """Makes the directory this attempt's. Returns the record to `begin` with."""
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    record = assignment.record(installed, fingerprints)
    directory.take_over(assignment.attempt)
    if not directory.record():
        directory.write_record(record)
    directory.clear_unfinished()
    return record


def begin(directory: RunDirectory, record: RunRecord, attempt: int, origin: Origin | None) -> list[Row]:
    """Records what has changed, and forgets the steps after `origin`. Returns the metrics of those before."""
    before, step = directory.record() or record, origin.step if origin else 0
    then, now = _leaves(_comparable(before)), _leaves(_comparable(record))
    changes = {name: (then.get(name), now.get(name)) for name in then | now if then.get(name) != now.get(name)}
    source = str(origin.stored.folder) if origin and origin.foreign else None
    history = [*before.history, Beginning(attempt=attempt, step=step, source=source, changes=changes)]
    directory.write_record(record.model_copy(update={"history": history, "exported_step": before.exported_step}))
    if origin and origin.foreign:
        directory.write_metrics(RunDirectory(origin.stored.folder.parent.parent).metrics() if step else [])
    return directory.rewind(step)


def _comparable(record: RunRecord) -> Json:
    return {"spec": record.spec, "versions": record.versions, "fingerprints": record.fingerprints}


def _leaves(document: Json, prefix: str = "") -> dict[str, JsonValue]:
    found: dict[str, JsonValue] = {}
    for key, value in document.items():
        found |= _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found
