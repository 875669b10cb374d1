"""Finds the checkpoints that an attempt may begin with: the run's own, or else the one that `resumeFrom` names."""

from collections.abc import Iterator
from dataclasses import dataclass

from nrl_api.errors import UserError, either
from nrl_api.spec.recovery import Rewind
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import checkpoints, fs
from nrl_api.storage.checkpoints import CheckpointStore, StoredCheckpoint
from nrl_api.storage.run_directory import RunDirectory

_MAX_STEPS_IN_HINT = 20
_MAX_STEPS_IN_WARNING = 3


@dataclass(frozen=True)
class ResumePoint:
    """A checkpoint to begin with."""

    stored: StoredCheckpoint
    foreign: bool = False  # Whether it is another run's.
    weights_only: bool = False  # Whether the optimizer, the step and the data's cursor begin anew.

    @property
    def step(self) -> int:
        return 0 if self.weights_only else self.stored.step

    @property
    def run_directory(self) -> RunDirectory:
        """That of the checkpoint's run. It is empty if the checkpoint has been copied out of it."""
        return RunDirectory(self.stored.folder.parent.parent)


def candidates(directory: RunDirectory, spec: TrainingSpec) -> Iterator[ResumePoint]:
    """Yields the resume points, newest first. `resumeFrom` is read only once the run's own checkpoints are used up."""
    if rewind := pending_rewind(directory, spec):
        yield ResumePoint(_rewind_target(directory, rewind))
        raise UserError(f"spec.resume.rewind.step: the checkpoint of step {rewind.step} is damaged; choose another")
    yield from map(ResumePoint, directory.checkpoints.complete())
    if not spec.resume_from:
        return
    path = spec.resume_from.path
    if not spec.learns:
        # A run without checkpoints keeps to the one that its results came from, while the other run goes on saving.
        record = directory.record()
        if record and has_results(directory) and record.history:
            path = record.history[-1].source or path
    weights_only = spec.resume_from.state == "weights" or not spec.learns
    yield ResumePoint(_foreign_checkpoint(path), foreign=True, weights_only=weights_only)


def pending_rewind(directory: RunDirectory, spec: TrainingSpec) -> Rewind | None:
    """Returns `spec.resume.rewind`, unless it has been carried out, or the run is new and has nothing to undo."""
    rewind = spec.resume.rewind if spec.resume else None
    record = directory.record() if rewind else None
    if not (rewind and record and record.history):
        return None
    return None if any(start.rewind == rewind.key for start in record.history) else rewind


def has_results(directory: RunDirectory) -> bool:
    return bool(directory.metrics() or directory.evaluations())


def complete_checkpoints(location: str, field: str) -> list[StoredCheckpoint]:
    """Returns another run's checkpoints, newest first. `field` is the one that names the run, for errors."""
    other_run = RunDirectory(fs.to_path(location).absolute())
    if not other_run.record():
        hint = "" if "/" in location else f"; give the path that kubectl nrl status {location} shows"
        raise UserError(f"{field}: {location} is no run directory, since it has no run.yaml{hint}")
    if not (complete := other_run.checkpoints.complete()):
        raise UserError(f"{field}: the run in {location} has no complete checkpoint")
    return complete


def reject_damaged(resume_point: ResumePoint, damaged_file: str) -> None:
    """Marks a checkpoint of this run as damaged. Another run's is an error, since the user has chosen it."""
    reason = f"{damaged_file} does not match its checksum"
    stored = resume_point.stored
    if resume_point.foreign:
        raise UserError(f"spec.resumeFrom.path: {stored.folder} is damaged: {reason}; name an earlier one")
    stored.mark_damaged(reason)


def damage_warning(directory: RunDirectory, first_step: int) -> str | None:
    """Returns a warning if there are checkpoints that are newer than the one that the attempt begins with."""
    scanned = directory.checkpoints.scan()
    damaged = [f"step {step} ({reason})" for step, reason in scanned.items() if step > first_step]
    if not damaged:
        return None
    listed = ", ".join(damaged[:_MAX_STEPS_IN_WARNING])
    return f"Passed over the damaged checkpoint of {listed}, and went back to step {first_step}"


def _rewind_target(directory: RunDirectory, rewind: Rewind) -> StoredCheckpoint:
    by_step = {stored.step: stored for stored in directory.checkpoints.complete()}
    if rewind.step not in by_step:
        hint = f"choose step {either(list(by_step)[:_MAX_STEPS_IN_HINT])}" if by_step else "it has none, so remove this"
        raise UserError(f"spec.resume.rewind.step: the run has no complete checkpoint of step {rewind.step}; {hint}")
    return by_step[rewind.step]


def _foreign_checkpoint(location: str) -> StoredCheckpoint:
    """Returns the checkpoint at `location`, or the newest one if that is a run directory."""
    path = fs.to_path(location).absolute()
    if RunDirectory(path).record():
        return complete_checkpoints(location, "spec.resumeFrom.path")[0]
    checkpoint_or_reason = checkpoints.read(path)
    if isinstance(checkpoint_or_reason, StoredCheckpoint):
        return checkpoint_or_reason
    if path.exists():
        raise UserError(f"spec.resumeFrom.path: {location} is no complete checkpoint: {checkpoint_or_reason}")
    steps = [str(sibling.step) for sibling in CheckpointStore(path.parent).complete()]
    hint = f"; that run has the steps {', '.join(steps[:_MAX_STEPS_IN_HINT])}" if steps else ""
    raise UserError(f"spec.resumeFrom.path: there is no {location}{hint}")
