"""Sets an attempt up, runs it, and saves what can be saved when it is cut short."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nrl_api.assignment import TrainingAssignment
from nrl_api.causes import Cause, PassingError
from nrl_api.channel import Channel
from nrl_api.errors import UserError
from nrl_api.events import Ended
from nrl_api.run_directory import RunDirectory, Superseded
from nrl_api.stored import RunRecord
from nrl_pod import cargo
from nrl_pod.crew import Crew
from nrl_pod.plan import roles_of
from nrl_trainer import diagnosis, loop, placement, rehearsal, resume, workers
from nrl_trainer.checks import Inputs
from nrl_trainer.frozen import Frozen
from nrl_trainer.inquest import Inquest
from nrl_trainer.journal import Journal
from nrl_trainer.report import Report
from nrl_trainer.run import Run
from nrl_trainer.saving import Saver
from nrl_trainer.watch import Interrupted, Watch

log = logging.getLogger(__name__)
_RETRY_SECONDS = 5


def attempt(assignment: TrainingAssignment, channel: Channel, watch: Watch, inputs: Inputs, frozen: Frozen) -> Ended:
    spec, directory = assignment.spec, RunDirectory(assignment.run_directory)
    report = Report(channel, directory, spec)
    steps, newest = spec.training.steps, next(iter(directory.checkpoints.whole()), None)
    finished = Ended(outcome="Succeeded", message=f"Finished {steps} steps; the model is in {directory.model}")
    report.checkpoints()
    if newest and newest.step == steps == directory.exported_step():
        report.position(steps, directory.metrics(), newest.manifest.trained_seconds)
        return finished

    with _using(directory):
        record = resume.claim(directory, assignment, inputs.fingerprints)
    variables = {"PYTHONPATH": os.environ["PYTHONPATH"]} if frozen.import_paths else {}
    door = Path(assignment.door)
    crew = Crew(door, []) if assignment.local else Crew(door, roles_of(spec.cluster.workers), cargo.pack(frozen.cargo))
    inquest, run = Inquest(crew), None
    with placement.connected(assignment, variables), watch.over(inquest):
        try:
            run = _start(assignment, channel, watch, report, inputs, record, inquest)
            loop.train(run)
            _finish(run)
            return rehearsal.verdict(run) if assignment.purpose == "rehearsal" else finished
        except Interrupted:
            assert run, "before training, the watch ends the process itself"
            _save_and_halt(run)
            return watch.stall or _stopped(run)
        except Superseded:
            raise
        except Exception as error:
            ending = diagnosis.describe(error)
            log.error(ending.message, exc_info=diagnosis.traced(error))
            watch.post_mortem(error)
            ending = inquest.explain(ending)
            if run and inquest.ranks_live:
                _rescue(run)
            return ending


@contextmanager
def _using(directory: RunDirectory) -> Iterator[None]:
    """Wrong keys or rights are the user's to mend. An outage, which the cause shows, is still tried again."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot use the run directory {directory.path}: {error}") from error


def _start(
    assignment: TrainingAssignment,
    channel: Channel,
    watch: Watch,
    report: Report,
    inputs: Inputs,
    record: RunRecord,
    inquest: Inquest,
) -> Run:
    spec, number, directory = assignment.spec, assignment.attempt, RunDirectory(assignment.run_directory)
    report.doing("Loading the model into the trainer and the engines")
    while not inquest.crew.is_supplied():
        time.sleep(0.1)
    inquest.ranks = workers.place_ranks(spec)
    policy, engines = workers.start(assignment, inputs.model, inquest.ranks, inquest.crew, report.doing)
    log.info(
        "%s computes in %s and %s generates; weights go by %s, in buckets of up to %.1f MiB",
        *(spec.training.backend, policy.config.precision, spec.rollout.engine, engines.weights.method),
        max(bucket.size for bucket in engines.weights.buckets) / 2**20,
    )
    origin = resume.first_intact(directory, spec, policy.damaged_files)
    step, cursor, seconds = (origin.step, origin.cursor, origin.trained_seconds) if origin else (0, 0, 0.0)
    report.warn("CheckpointDamaged", resume.damage_warning(directory, step))
    report.checkpoints()
    if origin:
        resume.require_fit(origin, inputs.identity, spec.training.steps)
        where = str(origin.stored.folder) if origin.foreign else f"the checkpoint of step {step}"
        report.doing(f"Beginning with the weights of {where}" if origin.weights_only else f"Resuming from {where}")
        policy.load(origin.stored.folder, None if origin.weights_only else step)
    journal = Journal(directory, number, resume.begin(directory, record, number, origin))
    borrowed = bool(origin and origin.foreign)
    saver = Saver(spec.checkpoints, number, directory, journal, policy, report, channel, None if borrowed else step)
    run = Run(spec, directory, report, journal, watch, inputs, policy, engines, saver, step, cursor, seconds)
    with _using(directory):
        run.write_model_files(directory.model_files)
    watch.advance()
    report.position(step, journal.rows, seconds)
    if borrowed:
        run.save(wait=False)  # The other run may prune its own.
    return run


def _finish(run: Run) -> None:
    """To give up would lose every step since the last checkpoint, so this waits for full storage to be mended."""
    deadline = time.monotonic() + run.spec.deadlines.stall_seconds
    run.save(wait=True)
    while run.saver.saved_step != run.step:
        if time.monotonic() > deadline:
            raise PassingError(f"cannot save the last step: {run.saver.error}", Cause.STORAGE)
        run.report.doing(f"Cannot save the last step, and will keep trying: {run.saver.error}")
        time.sleep(_RETRY_SECONDS)
        run.watch.check()
        run.save(wait=True)
    run.export()


def _save_and_halt(run: Run) -> None:
    run.engines.halt()
    run.save(wait=True)


def _stopped(run: Run) -> Ended:
    message = f"Stopped after step {run.step} of {run.spec.training.steps}"
    if run.saver.saved_step != run.step:
        message += f", without a new checkpoint: {run.saver.error}"
    return Ended(outcome="Stopped", message=message)


def _rescue(run: Run) -> None:
    """A reward or an engine that fails leaves the ranks whole. Otherwise a save under way may still end."""
    try:
        if run.can_save:
            _save_and_halt(run)
        else:
            run.saver.settle(wait=True, deadline=time.monotonic() + run.spec.checkpoints.grace_period_seconds)
    except Exception as error:  # noqa: BLE001 - it must not hide the failure that came first
        log.warning("Could not save step %d: %s", run.step, diagnosis.describe(error).message)
