"""What an attempt writes to the run directory as it begins: its claim, the hub commits, and what has changed."""

import logging
from importlib import metadata
from pathlib import Path

from nrl_api.errors import one_line
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.schema.base import Json
from nrl_api.schema.cel import leaves
from nrl_api.storage.records import AttemptStart, RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.hub.client import Repository
from nrl_trainer.resuming.changed_defaults import changed_defaults
from nrl_trainer.resuming.experiment import FINGERPRINT_DESCRIPTIONS, MODEL_KEY
from nrl_trainer.resuming.resume_points import ResumePoint

log = logging.getLogger(__name__)
_LIBRARIES = ("torch", "transformers", "ray", "vllm", "megatron-core", "transformer-engine")


def claim_directory(directory: RunDirectory, job_config: TrainingJobConfig, fingerprints: dict[str, str]) -> RunRecord:
    """Makes the directory this attempt's, and returns the record to give to `record_start`."""
    versions = {name: package.version for name in _LIBRARIES for package in metadata.distributions(name=name)}
    record = job_config.record(versions, fingerprints)
    if (model_folder := Path(job_config.spec.model.name)).is_dir():
        record = record.model_copy(update={"model_folder": str(model_folder.absolute())})
    directory.take_over(job_config.attempt)
    if not directory.record():
        directory.write_record(record)
    directory.accept_repairs()
    directory.clear_unfinished()
    return record


def pinned_commits(directory: RunDirectory | None, resume_point: ResumePoint | None) -> dict[str, str]:
    """Returns the hub commits that the run keeps to, by the key of each repository, since a branch may have moved."""
    record = directory.record() if directory else None
    commits: dict[str, str] = {}
    if resume_point and not resume_point.weights_only:  # With only its weights, another run is a new experiment.
        commits |= resume_point.stored.manifest.hub_commits or {}
    if record:
        commits |= _model_commit(record.spec.get("model"), record.fingerprints.get("modelCommit"))
        commits |= record.hub_commits or {}
    if resume_point:
        manifest = resume_point.stored.manifest
        commits |= _model_commit(manifest.identity.get(MODEL_KEY), manifest.model_commit)
    return commits


def pin_commits(directory: RunDirectory, commits: dict[str, str]) -> None:
    """Adds hub commits to the run's record, for all later attempts."""
    record = directory.record()
    assert record, "the attempt has claimed the directory"
    pinned = record.hub_commits or {}
    if pinned | commits != pinned:
        directory.write_record(record.model_copy(update={"hub_commits": pinned | commits}))


def record_start(
    directory: RunDirectory,
    record: RunRecord,
    job_config: TrainingJobConfig,
    step: int,
    resume_point: ResumePoint | None,
) -> None:
    """Logs and records what has changed since the last attempt, or since the other run that this one begins from."""
    previous = directory.record() or record
    source = None
    source_record = None
    if resume_point and resume_point.foreign:
        source = str(resume_point.stored.folder)
        if not previous.history:
            source_record = resume_point.run_directory.record()

    changes = _changes(source_record or previous, record)
    if source_record:
        changes = {key: values for key, values in changes.items() if not key.startswith("spec.resumeFrom.")}
    for key, (old, new) in changes.items():
        change = FINGERPRINT_DESCRIPTIONS.get(key) or f"{key}: {one_line(repr(old), 80)} -> {one_line(repr(new), 80)}"
        log.info("Changed from %s: %s", source_record.name if source_record else "the last attempt", change)
    new_defaults = changed_defaults(source_record or previous, job_config.spec)
    for sentence in new_defaults:
        log.warning("An earlier nrl began this run. From now on, %s; see CHANGELOG.md", sentence)

    resume = job_config.spec.resume
    start = AttemptStart(
        attempt=job_config.attempt,
        step=step,
        source=source,
        changes=changes,
        changed_defaults=new_defaults or None,
        rewind=resume.rewind.key if resume and resume.rewind else None,
    )
    carried_over = {
        "history": [*previous.history, start],
        "exported_step": previous.exported_step,
        "hub_commits": previous.hub_commits,
        "memory_adjustments": previous.memory_adjustments,
    }
    directory.write_record(record.model_copy(update=carried_over))


def rewind(directory: RunDirectory, step: int, resume_point: ResumePoint | None) -> None:
    """Leaves the directory with the metrics of the steps up to `step`, which may be another run's."""
    if resume_point and resume_point.foreign and step:
        other_run = resume_point.run_directory
        directory.write_metrics(other_run.metrics())
        directory.write_evaluations(other_run.evaluations())
    directory.rewind(step)


def _model_commit(model: Json | None, commit: str | None) -> dict[str, str]:
    if not (model and commit):
        return {}
    return {Repository("model", model["name"], model.get("revision")).key: commit}


def _changes(old_record: RunRecord, new_record: RunRecord) -> dict[str, tuple[object, object]]:
    """Returns the old and the new value of each setting, library version and fingerprint that differs."""
    old, new = (
        leaves({"spec": record.spec, "versions": record.versions, "fingerprints": record.fingerprints})
        for record in (old_record, new_record)
    )
    settings = (key for key in old | new if not key.startswith("spec.resume."))  # Those are requests.
    return {key: (old.get(key), new.get(key)) for key in settings if old.get(key) != new.get(key)}
