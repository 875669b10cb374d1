"""Tells from a run directory alone what the status of its RLRun would say."""

import re

from nrl_api.protocol.progress import best_evaluation, evaluations_of, progress_of
from nrl_api.spec.recovery import Best
from nrl_api.status import MAX_CHECKPOINTS, Checkpoint, Logs, Phase, Status
from nrl_api.storage import checkpoints, fs
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory


def status_of(directory: RunDirectory, record: RunRecord | None, *, with_metrics: bool) -> Status:
    """Returns the directory's checkpoints and its newest log, and `with_metrics` also its progress and evaluations."""
    spec = record.spec if record else {}
    attempt = newest_logged_attempt(directory)
    status = Status(
        run_directory=str(directory.path),
        checkpoints=_checkpoints(directory, Best.of_spec(spec), is_program="entrypoint" in spec),
        logs=Logs(path=str(directory.log(attempt))) if attempt else None,
    )
    if not with_metrics:
        return status
    rows = directory.metrics()
    evaluations = directory.evaluations()
    step = int(rows[-1]["step"]) if rows else 0
    has_finished = directory.exported_step() == step
    trained_seconds = sum(row.get("stepSeconds", 0) for row in rows)
    changes = {
        "phase": Phase.SUCCEEDED if has_finished else None,
        "progress": progress_of(step, step if has_finished else None, rows, trained_seconds) if rows else None,
        "evaluations": evaluations_of(evaluations),
        "best_evaluation": best_evaluation(evaluations, Best.of_evaluations(spec)),
    }
    return status.model_copy(update=changes)


def newest_logged_attempt(directory: RunDirectory) -> int | None:
    """In an object store, a log may be only segments so far."""
    logs = directory.log(1).parent
    matches = (re.match(r"attempt-(\d+)\.log", name) for name in [*fs.names(logs), *fs.names(logs / ".nrl")])
    return max((int(match[1]) for match in matches if match), default=None)


def _checkpoints(directory: RunDirectory, by: Best, *, is_program: bool) -> list[Checkpoint]:
    if is_program:
        reported = sorted(directory.checkpoint_paths().items(), reverse=True)
        return [Checkpoint(step=step, path=path) for step, path in reported[:MAX_CHECKPOINTS]]
    complete = directory.checkpoints.complete()
    best = checkpoints.best(complete, by)
    shown = complete[:MAX_CHECKPOINTS]
    if best and best not in shown:
        shown[-1] = best
    return [Checkpoint(step=stored.step, path=str(stored.folder), best=stored is best or None) for stored in shown]
