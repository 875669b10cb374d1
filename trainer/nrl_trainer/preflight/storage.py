"""Whether the run directory can be used, and whether the run can go on from what is there."""

import errno
import tempfile
from pathlib import Path

from nrl_api.errors import UserError, one_line
from nrl_api.spec.pods import UNWRITABLE_VOLUME_HINT
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.preflight.storage_probe import ProbeFailed, run_probe
from nrl_trainer.resuming import experiment, resume_points
from nrl_trainer.resuming.resume_points import ResumePoint

_UNKNOWN = "(not known yet)"


def usable(directory: RunDirectory, name: str, uid: str | None) -> RunDirectory:
    """Wrong keys or rights are the user's to mend. An outage, which the cause shows, is still tried again."""
    try:
        directory.require_owner(name, uid)
        run_probe(directory.path)
    except (OSError, ProbeFailed) as failure:
        error = failure.error if isinstance(failure, ProbeFailed) else failure
        problem = f"cannot use the run directory {directory.path}: {one_line(str(failure), 500)}"
        raise UserError(f"{problem}; {_way_out(directory.path, error)}") from error
    return directory


def _way_out(path: Path, error: OSError) -> str:
    if not fs.on_disk(path):
        return (
            "check the bucket, the address and the keys in spec.storage.secretName, "
            "and the rights to list, read, write and delete"
        )
    if error.errno in (errno.ENOSYS, errno.ENOTSUP):
        return "its file system must rename files and append to them; for a bucket, use spec.storage.uri"
    if isinstance(error, PermissionError):
        return UNWRITABLE_VOLUME_HINT
    return "see that its volume has room, and that the run's user may write there"


def origin(directory: RunDirectory | None, spec: TrainingSpec) -> ResumePoint | None:
    """Without a run directory, `resumeFrom` can still be looked at. Of a run to evaluate, its newest stands for all."""
    if spec.evaluation.run:
        return ResumePoint(
            resume_points.complete_checkpoints(spec.evaluation.run, "spec.evaluation.run")[0],
            foreign=True,
            weights_only=True,
        )
    with tempfile.TemporaryDirectory() as empty:
        return next(resume_points.candidates(directory or RunDirectory(empty), spec), None)


def require_fit(
    origin: ResumePoint | None,
    spec: TrainingSpec,
    model_files: str | None,
    rows: str | None,
    steps: int | None,
    chat_template: str | None,
) -> None:
    """What is not known counts as unchanged."""
    if origin:
        then = origin.stored.manifest.identity
        now = experiment.identity(spec, model_files or _UNKNOWN, rows or _UNKNOWN, None, chat_template)
        experiment.require_same_experiment(
            origin, {name: then.get(name) if new == _UNKNOWN else new for name, new in now.items()}, steps
        )
