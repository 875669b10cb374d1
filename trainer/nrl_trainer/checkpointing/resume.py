"""Decides where an attempt begins, and refuses to go on from another experiment's weights."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from nrl_api.errors import UserError, one_line
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.redaction.secret_names import without_secrets
from nrl_api.schema.base import Json
from nrl_api.schema.cel import leaves
from nrl_api.spec.data import Source
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage import checkpoints, fs
from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_api.storage.records import AttemptStart, RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.checkpointing import changed_defaults as upgrades
from nrl_trainer.hub.client import Repository

log = logging.getLogger(__name__)
_LIBRARIES = ("torch", "transformers", "ray", "vllm", "megatron-core", "transformer-engine")
_MODEL = "spec.model"
_MODEL_FILES = "the files of spec.model"
_LORA = "spec.model.lora"
_CHAT_TEMPLATE = "the file of spec.model.chatTemplate"
_ROWS = "the rows of spec.data"
_ROWS_WAY_OUT = (
    "change it back to resume (for a hub data set, set its revision to the old commit), or use a new run directory"
)
_SAID = {
    "fingerprints.chatTemplate": _CHAT_TEMPLATE,
    "fingerprints.model": _MODEL_FILES,
    "fingerprints.data": _ROWS,
    "fingerprints.evalData": "the rows of spec.data.eval",
    "fingerprints.code": "the code of a reward or a workflow",
}
_SOURCES = (_MODEL, "spec.resumeFrom", "spec.data", "fingerprints.model", "fingerprints.chatTemplate")
_MUST_STAY = {
    "generate": (*_SOURCES, "fingerprints.data"),
    "evaluate": (
        *(*_SOURCES, "fingerprints.evalData", "fingerprints.code", "spec.evaluation.run", "spec.algorithm"),
        *("spec.rewards", "spec.auxiliaryModels", "spec.workflow", "spec.training.seed"),
        *("spec.rollout.temperature", "spec.rollout.maxNewTokens", "spec.rollout.stop"),
    ),
}


@dataclass(frozen=True)
class ResumePoint:
    """A checkpoint to begin with."""

    stored: StoredCheckpoint
    foreign: bool = False
    weights_only: bool = False

    @property
    def step(self) -> int:
        return 0 if self.weights_only else self.stored.step


def origins(directory: RunDirectory, spec: TrainingSpec) -> Iterator[ResumePoint]:
    """The best first. `resumeFrom` is not looked at while the run has a checkpoint of its own."""
    yield from map(ResumePoint, directory.checkpoints.complete())
    if source := spec.resume_from:
        # A run without checkpoints keeps to the one that its results came from, while the other run goes on saving.
        record = None if spec.learns else _with_results(directory)
        path = (record and record.history and record.history[-1].source) or source.path
        yield ResumePoint(_foreign(path), foreign=True, weights_only=source.state == "weights" or not spec.learns)


def _with_results(directory: RunDirectory) -> RunRecord | None:
    record = directory.record()
    return record if record and (directory.metrics() or directory.evaluations()) else None


def whole_of(location: str, field: str) -> list[StoredCheckpoint]:
    """Another run's checkpoints, newest first."""
    other = RunDirectory(fs.to_path(location).absolute())
    if not other.record():
        raise UserError(f"{field}: {location} is no run directory, since it has no run.yaml")
    if not (whole := other.checkpoints.complete()):
        raise UserError(f"{field}: the run in {location} has no whole checkpoint")
    return whole


def _foreign(location: str) -> StoredCheckpoint:
    other = RunDirectory(fs.to_path(location).absolute())
    if other.record():
        return whole_of(location, "spec.resumeFrom.path")[0]
    found = checkpoints.read(other.path)
    if isinstance(found, StoredCheckpoint):
        return found
    if other.path.exists():
        raise UserError(f"spec.resumeFrom.path: {location} is no whole checkpoint: {found}")
    beside = [str(each.step) for each in checkpoints.CheckpointStore(other.path.parent).complete()]
    hint = f"; that run has the steps {', '.join(beside[:20])}" if beside else ""
    raise UserError(f"spec.resumeFrom.path: there is no {location}{hint}")


def hub_commits(directory: RunDirectory | None, origin: ResumePoint | None) -> dict[str, str]:
    """The commits that the run is pinned to, by the key of each repository, since a branch may have moved."""
    record = directory.record() if directory else None
    commits: dict[str, str] = {}
    if origin and not origin.weights_only:  # With only its weights, another run is a new experiment.
        commits |= origin.stored.manifest.hub_commits or {}
    if record:
        commits |= _model_commit(record.spec.get("model"), record.fingerprints.get("modelCommit"))
        commits |= record.hub_commits or {}
    if origin:
        commits |= _model_commit(origin.stored.manifest.identity.get(_MODEL), origin.stored.manifest.model_commit)
    return commits


def _model_commit(model: Json | None, commit: str | None) -> dict[str, str]:
    return {Repository("model", model["name"], model.get("revision")).key: commit} if model and commit else {}


def pin(directory: RunDirectory, commits: dict[str, str]) -> None:
    """Adds `commits` to the run's record, for all later attempts."""
    record = directory.record()
    assert record, "the attempt has claimed the directory"
    before = record.hub_commits or {}
    if before | commits != before:
        directory.write_record(record.model_copy(update={"hub_commits": before | commits}))


def identity(
    spec: TrainingSpec, model_files: str, rows: str, buffer: str | None, chat_template: str | None = None
) -> Json:
    """The data counts by its rows, and not by its path or revision. What is only measured does not count."""
    data = {key: value for key, value in leaves(spec.data.document()).items() if key != "eval"}
    data["mixture"] = [_source_identity(source) for source in spec.data.mixture or ()]
    optional = {"the buffer that it learns from": buffer, _CHAT_TEMPLATE: chat_template}
    return {
        _MODEL: spec.model.model_dump(by_alias=True, exclude_none=True, exclude={"lora"}),
        _MODEL_FILES: model_files,
        _LORA: spec.model.lora and spec.model.lora.document(),
        "spec.algorithm.name": spec.algorithm.name,
        "spec.algorithm.critic.model": spec.algorithm.critic.model,
        "spec.warmUp.steps": spec.warm_up and spec.warm_up.steps,
        "spec.data": {key: value for key, value in data.items() if not key.endswith((".path", ".revision"))},
        _ROWS: rows,
    } | {name: digest for name, digest in optional.items() if digest}


def _source_identity(source: Source) -> Json:
    """Stored checkpoints have no key for a prompt template unless the source has one."""
    unset = set() if source.prompt_template else {"prompt_template"}
    return source.model_dump(exclude={"path", "revision", "rewards", *unset})


def require_fit(origin: ResumePoint, now: Json, steps: int | None) -> None:
    then = origin.stored.manifest.identity
    folder = origin.stored.folder
    weights = (_MODEL_FILES, _LORA)
    names = weights if origin.weights_only else [name for name in now if not (origin.foreign and name == _MODEL)]
    if changed := [name for name in names if now[name] != then.get(name, now[name])]:
        way_out = "change it back to resume, or use a new run directory"
        if changed == [_ROWS]:
            way_out = _ROWS_WAY_OUT
        if origin.foreign:
            way_out = "name the same model" if set(weights) & set(changed) else "set spec.resumeFrom.state: weights"
        raise UserError(f"{' and '.join(changed)} changed since {folder} was trained; {way_out}")
    if steps is not None:
        require_steps(steps, origin.step)


def require_same_work(directory: RunDirectory, spec: TrainingSpec, fingerprints: dict[str, str]) -> None:
    """For the modes that have no checkpoint to say what their results came from."""
    if not (record := directory.record()) or (spec.learns and record.spec.get("mode") == spec.mode):
        return
    names = ("spec.mode", *_MUST_STAY.get(spec.mode, ()))
    then = leaves({"spec": _without_revisions(record.spec), "fingerprints": record.fingerprints})
    now = leaves({"spec": _without_revisions(without_secrets(spec.document())), "fingerprints": fingerprints})
    differing = [key for key in then | now if then.get(key) != now.get(key)]
    changed = [_SAID.get(name, name) for name in names if any(f"{key}.".startswith(f"{name}.") for key in differing)]
    if changed and _with_results(directory):
        raise UserError(
            f"{' and '.join(changed)} changed since the results in {directory.path} were made; "
            "change it back to resume, or use a new run directory"
        )


def _without_revisions(spec: Json) -> Json:
    """A spec's document without its data sets' revisions, since the rows' fingerprints say whether those matter."""
    spec = copy.deepcopy(spec)
    data = spec.get("data", {})
    single = [data[field] for field in ("train", "warmUp", "expert") if field in data]
    for source in [*single, *data.get("mixture", ()), *data.get("eval", ())]:
        source.pop("revision", None)
    return spec


def require_steps(steps: int, done: int) -> None:
    if steps < done:
        raise UserError(f"spec.training.steps: the run is at step {done} already; ask for at least that many")


def pass_over(origin: ResumePoint, damaged_file: str) -> None:
    """Marks a checkpoint of this run as damaged. Another run's is refused, since the user has chosen it."""
    reason = f"{damaged_file} does not match its checksum"
    if origin.foreign:
        raise UserError(f"spec.resumeFrom.path: {origin.stored.folder} is damaged: {reason}; name an earlier one")
    origin.stored.mark_damaged(reason)


def damage_warning(directory: RunDirectory, step: int) -> str | None:
    """For checkpoints that are newer than the one that the attempt begins with."""
    passed = [f"step {at} ({why})" for at, why in directory.checkpoints.scan().items() if at > step]
    if not passed:
        return None
    return f"Passed over the damaged checkpoint of {', '.join(passed[:3])}, and went back to step {step}"


def claim(directory: RunDirectory, assignment: TrainingJobConfig, fingerprints: dict[str, str]) -> RunRecord:
    """Makes the directory this attempt's. Returns the record to `begin` with."""
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    record = assignment.record(installed, fingerprints)
    directory.take_over(assignment.attempt)
    if not directory.record():
        directory.write_record(record)
    directory.accept_repairs()
    directory.clear_unfinished()
    return record


def begin(
    directory: RunDirectory, record: RunRecord, assignment: TrainingJobConfig, step: int, origin: ResumePoint | None
) -> None:
    """Logs and records what has changed since the last attempt, or since the other run that it begins from."""
    before = directory.record() or record
    source = str(origin.stored.folder) if origin and origin.foreign else None
    source_record = _run_of(origin).record() if origin and origin.foreign and not before.history else None
    then = leaves(_comparable(source_record or before))
    now = leaves(_comparable(record))
    changes = {name: (then.get(name), now.get(name)) for name in then | now if then.get(name) != now.get(name)}
    if source_record:
        changes = {name: values for name, values in changes.items() if not name.startswith("spec.resumeFrom.")}
    for name, (old, new) in changes.items():
        change = _SAID.get(name) or f"{name}: {one_line(repr(old), 80)} -> {one_line(repr(new), 80)}"
        log.info("Changed from %s: %s", source_record.name if source_record else "the last attempt", change)
    changed_defaults = upgrades.changed_defaults(source_record or before, assignment.spec)
    for sentence in changed_defaults:
        log.warning("An earlier nrl began this run. From now on, %s; see CHANGELOG.md", sentence)
    beginning = AttemptStart(
        attempt=assignment.attempt, step=step, source=source, changes=changes, changed_defaults=changed_defaults or None
    )
    history = [*before.history, beginning]
    kept = {"history": history, "exported_step": before.exported_step, "hub_commits": before.hub_commits}
    directory.write_record(record.model_copy(update=kept))


def rewind(directory: RunDirectory, step: int, origin: ResumePoint | None) -> None:
    """Leaves the metrics of the steps up to `step`, which may be another run's."""
    if origin and origin.foreign and step:
        other = _run_of(origin)
        directory.write_metrics(other.metrics())
        directory.write_evaluations(other.evaluations())
    directory.rewind(step)


def _run_of(origin: ResumePoint) -> RunDirectory:
    """It is empty if the checkpoint has been copied out of its run directory."""
    return RunDirectory(origin.stored.folder.parent.parent)


def _comparable(record: RunRecord) -> Json:
    return {"spec": record.spec, "versions": record.versions, "fingerprints": record.fingerprints}
