"""Runs an attempt to its end, and saves what can be saved when it is cut short."""

import logging
import os
import time
from contextlib import closing
from pathlib import Path

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage.checkpoints import CheckpointDamaged, StoredCheckpoint
from nrl_api.storage.run_directory import RunDirectory, Superseded
from nrl_pod.node_agent import code_archive
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_pod.node_agent.roles import roles_of
from nrl_trainer import failures, loop
from nrl_trainer.actors import placement, reward_actors
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.checkpointing import resume
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.driver import setup
from nrl_trainer.driver.root_cause import RootCauseFinder
from nrl_trainer.driver.run import Run
from nrl_trainer.driver.watchdog import Interrupted, Watchdog
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.preflight import rehearsal
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.rollout.single_turn import RolloutRequest

log = logging.getLogger(__name__)
_RETRY_SECONDS = 5


def attempt(
    assignment: TrainingJobConfig, channel: Channel, watch: Watchdog, inputs: RunInputs, frozen: CodeSnapshot
) -> AttemptEnded:
    report = Reporter(assignment, channel, inputs.total_steps)
    ending = _attempt(assignment, channel, watch, inputs, frozen, report)
    report.end(ending.outcome)
    return ending


def _attempt(
    assignment: TrainingJobConfig,
    channel: Channel,
    watch: Watchdog,
    inputs: RunInputs,
    frozen: CodeSnapshot,
    report: Reporter,
) -> AttemptEnded:
    spec = assignment.spec
    directory = RunDirectory(assignment.run_directory)
    newest = next(iter(directory.checkpoints.complete()), None)
    report.checkpoints()
    if spec.learns and newest and newest.step == inputs.total_steps == directory.exported_step():
        report.begin(newest.step, directory.metrics(), directory.evaluations(), newest.manifest.trained_seconds)
        return _trained(inputs.total_steps, directory)

    with setup.using(directory):
        record = resume.claim(directory, assignment, inputs.fingerprints)
    variables = {"PYTHONPATH": os.environ["PYTHONPATH"]} if frozen.import_paths else {}
    door = Path(assignment.door)
    crew = NodeAgentGroup(door, [])
    if not assignment.local:
        crew = NodeAgentGroup(
            door, roles_of(spec.cluster.workers), code_archive.pack(reward_actors.folders_to_ship(assignment, frozen))
        )
    inquest = RootCauseFinder(crew)
    run = None
    with placement.connected(assignment, variables), watch.over(inquest):
        try:
            run = setup.begin(assignment, channel, watch, report, inputs, record, inquest)
            with closing(run):
                if spec.mode == "evaluate":
                    return _evaluate(run)
                loop.train(run)
                ending = _finish(run)
                return _rehearsal_verdict(run) if assignment.purpose == "rehearsal" else ending
        except Interrupted:
            assert run, "before training, the watch ends the process itself"
            _save_and_halt(run)
            return watch.stall or _stopped(run)
        except Superseded:
            raise
        except Exception as error:
            ending = failures.describe(error)
            log.error(ending.message, exc_info=failures.error_to_trace(error))
            watch.post_mortem(error)
            ending = inquest.explain(ending)
            if run and inquest.ranks_live:
                _rescue(run)
            if ending.cause == Cause.STORAGE and run and run.saver and run.saver.has_only_failed:
                return ending.model_copy(update={"cause": Cause.CANNOT_SAVE})  # A retry would begin at step 0.
            return ending


def _evaluate(run: Run) -> AttemptEnded:
    """What an earlier attempt has measured stays."""
    spec = run.spec
    directory = run.directory
    if not (spec.evaluation.run and run.learner):
        if not run.journal.evaluation(step := run.origin.stored.step if run.origin else 0):
            run.evaluate(step)
    else:
        for stored in reversed(resume.whole_of(spec.evaluation.run, "spec.evaluation.run")):
            run.watch.check()
            run.watch.advance(f"loading step {stored.step}")
            if run.journal.evaluation(stored.step):
                continue
            try:
                damaged = _load_to_evaluate(spec, run.learner.policy, stored)
            except FileNotFoundError:
                log.warning("The checkpoint of step %d has been pruned meanwhile", stored.step)
                continue
            if damaged:
                run.report.warn("CheckpointDamaged", f"Passed over step {stored.step}: {damaged[0]} is damaged")
            else:
                run.evaluate(stored.step)
    run.journal.flush()
    if not (count := len(run.journal.evaluations)):
        raise UserError(f"spec.evaluation.run: no checkpoint of {spec.evaluation.run} could be read")
    what = f"{count} checkpoint{'s' * (count > 1)}" if spec.evaluation.run else "the model"
    return AttemptEnded(
        outcome="Succeeded", message=f"Evaluated {what}; the results are in {directory.evaluations_file}"
    )


def _load_to_evaluate(spec: TrainingSpec, policy: TrainGroup, stored: StoredCheckpoint) -> list[str]:
    """Returns the files that are damaged. The next checkpoint overwrites what a damaged one has left in the ranks."""
    if damaged := policy.damaged_files(stored):
        return damaged
    try:
        setup.load_weights(spec, policy, stored)
    except CheckpointDamaged as damage:
        return [damage.file_name]
    return []


def _finish(run: Run) -> AttemptEnded:
    """To give up would lose every step since the last checkpoint, so this waits for full storage to be mended."""
    deadline = time.monotonic() + run.spec.deadlines.stall_seconds
    run.save(wait=True)
    while run.saver and run.saver.saved_step != run.step:
        run.saver.give_up_if_hopeless(run.spec.deadlines.stall_seconds)
        if time.monotonic() > deadline:
            raise RetryableError(f"cannot save the last step: {run.saver.error}", Cause.STORAGE)
        run.report.set_message(f"Cannot save the last step, and will keep trying: {run.saver.error}")
        time.sleep(_RETRY_SECONDS)
        run.watch.check()
        run.save(wait=True)
    if run.inputs.buffer and run.spec.mode != "learn":
        run.inputs.buffer.finish()
    if not run.saver:
        return AttemptEnded(outcome="Succeeded", message=f"Put {run.step} steps of replies into the buffer")
    run.export()
    return _trained(run.step, run.directory)


def _trained(steps: int, directory: RunDirectory) -> AttemptEnded:
    return AttemptEnded(outcome="Succeeded", message=f"Finished {steps} steps; the model is in {directory.model}")


def _save_and_halt(run: Run) -> None:
    if run.explorer:
        run.explorer.engines.halt()
    if not run.busy:
        run.save(wait=True)
    elif run.saver:  # A step was given up after some of its updates, so only the save that began before it is sound.
        run.saver.settle(wait=True)


def _stopped(run: Run) -> AttemptEnded:
    if run.spec.mode == "evaluate":
        return AttemptEnded(outcome="Stopped", message=f"Stopped after {len(run.journal.evaluations)} evaluations")
    message = f"Stopped after step {run.step} of {run.inputs.total_steps}"
    if run.saver and run.saver.saved_step != run.step:
        message += f", without a new checkpoint: {run.saver.error}"
    return AttemptEnded(outcome="Stopped", message=message)


def _rescue(run: Run) -> None:
    """A reward or an engine that fails leaves the ranks whole. Otherwise a save under way may still end."""
    try:
        if run.can_save:
            _save_and_halt(run)
        elif run.saver:
            run.saver.settle(wait=True, deadline=time.monotonic() + run.spec.checkpoints.grace_period_seconds)
    except Exception as error:  # noqa: BLE001 - it must not hide the failure that came first
        log.warning("Could not save step %d: %s", run.step, failures.describe(error).message)


def _rehearsal_verdict(run: Run) -> AttemptEnded:
    """Generates one more batch from the newest weights, on which the engine and the trainer must agree."""
    if not (run.explorer and run.learner and (prompts := run.inputs.data.prompts)):
        return rehearsal.verdict(run.step, [], [])
    request = RolloutRequest(prompts.take(0, run.spec.training.batch_size), 1, seed=())
    groups = run.explorer.measure(request, run.step, Stopwatch(run.watch, "the verdict"))
    run.explorer.engines.make_way()
    samples = [sample for group in groups for episode in group.episodes for sample in episode.samples]
    return rehearsal.verdict(run.step, samples, run.learner.policy.read(samples, "policy"))
