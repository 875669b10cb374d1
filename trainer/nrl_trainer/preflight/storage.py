"""Checks that the run directory and the buffer can be used, and that the run can resume from what is stored."""

import errno
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from nrl_api.errors import UserError, one_line
from nrl_api.spec.pods import UNWRITABLE_VOLUME_HINT
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.buffers.buffer import ExperienceBuffer
from nrl_trainer.buffers.opening import open_buffer, require_comparable
from nrl_trainer.preflight.storage_probe import ProbeFailed, run_probe
from nrl_trainer.resuming import experiment, resume_points
from nrl_trainer.resuming.resume_points import ResumePoint

if TYPE_CHECKING:
    from nrl_trainer.models.pretrained import Pretrained

log = logging.getLogger(__name__)
_UNKNOWN = "(not known yet)"


def require_usable(directory: RunDirectory, name: str, uid: str | None) -> RunDirectory:
    """Returns the directory if this run owns it and can write checkpoints there.

    Wrong keys or rights are the user's to mend. An outage, which the error's cause shows, is still tried again.
    """
    try:
        directory.require_owner(name, uid)
        run_probe(directory.path)
    except (OSError, ProbeFailed) as failure:
        error = failure.error if isinstance(failure, ProbeFailed) else failure
        problem = f"cannot use the run directory {directory.path}: {one_line(str(failure), 500)}"
        raise UserError(f"{problem}; {_hint(directory.path, error)}") from error
    return directory


def _hint(path: Path, error: OSError) -> str:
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


def find_resume_point(directory: RunDirectory | None, spec: TrainingSpec) -> ResumePoint | None:
    """Returns the checkpoint that the run would begin with. Of a run to evaluate, the newest stands for all."""
    if spec.evaluation.run:
        newest = resume_points.complete_checkpoints(spec.evaluation.run, "spec.evaluation.run")[0]
        return ResumePoint(newest, foreign=True, weights_only=True)
    # Without a usable run directory, `resumeFrom` can still be looked at.
    with tempfile.TemporaryDirectory() as empty:
        return next(resume_points.candidates(directory or RunDirectory(empty), spec), None)


def require_resumable(
    resume_point: ResumePoint | None,
    spec: TrainingSpec,
    model_fingerprint: str | None,
    data_fingerprint: str | None,
    template_fingerprint: str | None,
    total_steps: int | None,
) -> None:
    """Raises if the run differs from the one that wrote the checkpoint. What is not known yet counts as unchanged."""
    if not resume_point:
        return
    stored = resume_point.stored.manifest.identity
    current = experiment.identity(
        spec, model_fingerprint or _UNKNOWN, data_fingerprint or _UNKNOWN, None, template_fingerprint
    )
    identity = {name: stored.get(name) if value == _UNKNOWN else value for name, value in current.items()}
    experiment.require_same_experiment(resume_point, identity, total_steps)


def checked_buffer(
    spec: TrainingSpec, directory: RunDirectory, name: str, uid: str | None, model: "Pretrained | None"
) -> ExperienceBuffer | None:
    """Opens the run's buffer, if it has one, and checks it against the model, if that could be read."""
    buffer = open_buffer(spec, directory, name, uid)
    if not (buffer and model):
        return buffer
    buffer.check(model.vocabulary_digest, writing=spec.mode != "learn")
    if spec.mode == "learn":
        if buffer.exists():
            require_comparable(buffer.take(0, 1) or (), spec.algorithm)
        else:
            log.warning("spec.buffer: there is no such buffer yet; the run will wait for its writer")
    elif rewind := resume_points.pending_rewind(directory, spec):
        buffer.require_no_steps_after(rewind.step)
    return buffer
