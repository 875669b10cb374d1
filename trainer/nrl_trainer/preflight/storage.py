"""Whether the run directory can be used, and whether the run can go on from what is there."""

import tempfile

from nrl_api import places
from nrl_api.errors import UserError, one_line
from nrl_api.run_directory import RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_trainer import resume
from nrl_trainer.resume import Origin

_PROBE = f"attempt{places.UNFINISHED}"  # If we are killed, a run directory may be left with this name in it.
_UNKNOWN = "(not known yet)"


def usable(directory: RunDirectory, name: str, uid: str | None) -> RunDirectory:
    """Wrong keys or rights are the user's to mend. An outage, which the cause shows, is still tried again."""
    try:
        directory.require_owner(name, uid)
        places.make_folder(directory.path)
        with places.as_os_errors(directory.path):
            (directory.path / _PROBE).write_bytes(b"\n")
        places.remove(directory.path / _PROBE)
    except OSError as error:
        way_out = "see that its volume has room, and that the run's user may write there"
        if not places.on_disk(directory.path):
            way_out = "check the bucket, and the address and the keys in spec.storage.secretName"
        raise UserError(one_line(f"cannot use the run directory {directory.path}: {error}; {way_out}")) from error
    return directory


def origin(directory: RunDirectory | None, spec: TrainingSpec) -> Origin | None:
    """Without a run directory, `resumeFrom` can still be looked at. Of a run to evaluate, its newest stands for all."""
    if spec.evaluation.run:
        return Origin(resume.whole_of(spec.evaluation.run, "spec.evaluation.run")[0], foreign=True, weights_only=True)
    with tempfile.TemporaryDirectory() as empty:
        return next(resume.origins(directory or RunDirectory(empty), spec), None)


def require_fit(
    origin: Origin | None,
    spec: TrainingSpec,
    model_files: str | None,
    rows: str | None,
    steps: int | None,
    chat_template: str | None,
) -> None:
    """What is not known counts as unchanged."""
    if origin:
        then = origin.stored.manifest.identity
        now = resume.identity(spec, model_files or _UNKNOWN, rows or _UNKNOWN, None, chat_template)
        resume.require_fit(
            origin, {name: then.get(name) if new == _UNKNOWN else new for name, new in now.items()}, steps
        )
