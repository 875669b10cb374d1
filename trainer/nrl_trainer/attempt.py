"""One attempt at a run, from its checked inputs to its result. It saves what it can when it is cut short."""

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
from nrl_api.storage.code_folder import PROJECT, CodeFolder
from nrl_api.storage.run_directory import RunDirectory, Superseded
from nrl_pod.node_agent import code_archive
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_pod.node_agent.roles import roles_of
from nrl_trainer import failures, loop
from nrl_trainer.actors import placement
from nrl_trainer.checkpointing import export, restore
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.driver import garbage_collection, setup
from nrl_trainer.driver.out_of_memory import MemoryAdjustments
from nrl_trainer.driver.root_cause import RootCauseFinder
from nrl_trainer.driver.run import Run
from nrl_trainer.driver.watchdog import Interrupted, Watchdog
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.preflight import rehearsal
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.resuming import resume_points, run_record
from nrl_trainer.resuming.resume_points import pending_rewind
from nrl_trainer.rollout.environments import registry as environments
from nrl_trainer.rollout.sampler import RolloutRequest

log = logging.getLogger(__name__)
_SAVE_RETRY_SECONDS = 5


def run_attempt(
    job_config: TrainingJobConfig,
    channel: Channel,
    watchdog: Watchdog,
    reporter: Reporter,
    inputs: RunInputs,
    code_snapshot: CodeSnapshot,
) -> AttemptEnded:
    """Starts the workers, runs the loop, and returns how the attempt ended."""
    spec = job_config.spec
    directory = RunDirectory(job_config.run_directory)
    newest = next(iter(directory.checkpoints.complete()), None)
    reporter.checkpoints()
    has_exported = spec.learns and directory.exported_step() == inputs.total_steps
    if has_exported and newest and newest.step == inputs.total_steps and not pending_rewind(directory, spec):
        reporter.begin(newest.step, directory.metrics(), directory.evaluations(), newest.manifest.trained_seconds)
        return _trained(inputs.total_steps, directory)

    with setup.explaining_storage_errors(directory):
        record = run_record.claim_directory(directory, job_config, inputs.fingerprints)
        adjustments = MemoryAdjustments(spec, directory, channel, job_config.attempt)
    actor_variables = {"PYTHONPATH": os.environ["PYTHONPATH"]} if code_snapshot.import_paths else {}
    root_cause_finder = RootCauseFinder(_node_agents(job_config, code_snapshot))
    run = None
    with (
        environments.running(job_config, inputs.model.tokenizer) as environment_variables,
        placement.connected(job_config, actor_variables | environment_variables),
        watchdog.monitoring(root_cause_finder.node_agents, root_cause_finder.explain),
    ):
        try:
            run = setup.start_run(
                job_config, channel, watchdog, reporter, inputs, record, root_cause_finder, adjustments.adjusted_spec
            )
            with closing(run), garbage_collection.only_of_new_objects():
                if spec.mode == "evaluate":
                    return _evaluate_only(run)
                loop.train(run)
                result = _finish(run)
                return _rehearsal_verdict(run) if job_config.purpose == "rehearsal" else result
        except Interrupted:
            assert run, "before training, the watchdog ends the process itself"
            run.halt_and_save()
            return watchdog.stall or _stopped(run)
        except Superseded:
            raise
        except Exception as error:
            result = failures.describe(error)
            log.error(result.message, exc_info=failures.error_to_trace(error))
            watchdog.post_mortem(error)
            result = root_cause_finder.explain(result)
            if run and root_cause_finder.train_workers_are_alive:
                _save_after_failure(run)
            if result.cause == Cause.STORAGE and run and run.checkpointer and run.checkpointer.has_only_failed:
                return result.model_copy(update={"cause": Cause.CANNOT_SAVE})  # A retry would begin at step 0.
            micro_batch_tokens = run.learner.train_group.largest_micro_batch() if run and run.learner else None
            return adjustments.after_failure(result, error, micro_batch_tokens)


def _node_agents(job_config: TrainingJobConfig, code_snapshot: CodeSnapshot) -> NodeAgentGroup:
    """Returns the agents of the worker pods, which bring the user's code there. A local run has none."""
    if job_config.local:
        return NodeAgentGroup(job_config.pod_folder, [])
    archive = code_archive.pack(_folders_to_ship(job_config, code_snapshot))
    return NodeAgentGroup(job_config.pod_folder, roles_of(job_config.spec.workers), archive)


def _folders_to_ship(job_config: TrainingJobConfig, code_snapshot: CodeSnapshot) -> tuple[Path, ...]:
    """Returns the folders that the node agents must bring to the worker pods.

    Reward and episode pods need the project too. With `code.path` there is no copy of it here, and every pod has it.
    """
    project = CodeFolder.in_pod_folder(job_config.pod_folder).path / PROJECT
    if job_config.spec.workers.keys() & {"rewards", "episodes"} and project.is_dir():
        return (*code_snapshot.worker_folders, project)
    return code_snapshot.worker_folders


def _evaluate_only(run: Run) -> AttemptEnded:
    """Runs the mode `evaluate`. What an earlier attempt has measured is not measured again."""
    other_run = run.spec.evaluation.run
    if other_run:
        _evaluate_checkpoints(run, other_run)
    else:
        step = run.resume_point.stored.step if run.resume_point else 0
        if not run.metrics_writer.evaluation(step):
            loop.evaluate(run, step)
    run.metrics_writer.flush()
    count = len(run.metrics_writer.evaluations)
    if not count:
        raise UserError(f"spec.evaluation.run: no checkpoint of {other_run} could be read")
    subject = f"{count} checkpoint{'s' * (count > 1)}" if other_run else "the model"
    message = f"Evaluated {subject}; the results are in {run.directory.evaluations_file}"
    return AttemptEnded(outcome="Succeeded", message=message)


def _evaluate_checkpoints(run: Run, other_run: str) -> None:
    """Evaluates each checkpoint of another run, oldest first."""
    assert run.learner, "only train workers can load a checkpoint"
    for stored in reversed(resume_points.complete_checkpoints(other_run, "spec.evaluation.run")):
        run.watchdog.check()
        run.watchdog.advance(f"loading step {stored.step}")
        if run.metrics_writer.evaluation(stored.step):
            continue
        try:
            damaged_file = restore.load_for_evaluation(run.spec, run.learner.train_group, stored)
        except FileNotFoundError:
            log.warning("The checkpoint of step %d has been pruned meanwhile", stored.step)
            continue
        if damaged_file:
            run.reporter.warn("CheckpointDamaged", f"Passed over step {stored.step}: {damaged_file} is damaged")
        else:
            loop.evaluate(run, stored.step)


def _finish(run: Run) -> AttemptEnded:
    """Saves the last step, and exports the model."""
    _save_last_step(run)
    if run.inputs.buffer and run.spec.mode != "learn":
        run.inputs.buffer.finish()
    if not run.checkpointer:
        return AttemptEnded(outcome="Succeeded", message=f"Put {run.step} steps of completions into the buffer")
    run.watchdog.advance("exporting the model")
    run.reporter.set_message("Exporting the model")
    checkpointer = run.checkpointer
    export.export_model(run.directory, run.inputs.model, checkpointer.train_group, run.step, checkpointer.attempt)
    return _trained(run.step, run.directory)


def _save_last_step(run: Run) -> None:
    """Keeps trying until the storage is mended, since giving up would lose every step after the last checkpoint."""
    patience_seconds = run.spec.deadlines.stall_seconds
    deadline = time.monotonic() + patience_seconds
    run.save(wait=True)
    while run.checkpointer and run.checkpointer.saved_step != run.step:
        run.checkpointer.give_up_if_hopeless(patience_seconds)
        if time.monotonic() > deadline:
            raise RetryableError(f"cannot save the last step: {run.checkpointer.error}", Cause.STORAGE)
        run.reporter.set_message(f"Cannot save the last step, and will keep trying: {run.checkpointer.error}")
        time.sleep(_SAVE_RETRY_SECONDS)
        run.watchdog.check()
        run.save(wait=True)


def _save_after_failure(run: Run) -> None:
    """Saves the last step if the failure left the train workers intact, as that of a reward or an engine does."""
    try:
        if run.can_save:
            run.halt_and_save()
        elif run.checkpointer:  # A save that began earlier may still end.
            run.checkpointer.wait(deadline=time.monotonic() + run.spec.checkpoints.grace_period_seconds)
    except Exception as error:  # noqa: BLE001 - it must not hide the failure that came first
        log.warning("Could not save step %d: %s", run.step, failures.describe(error).message)


def _trained(steps: int, directory: RunDirectory) -> AttemptEnded:
    return AttemptEnded(outcome="Succeeded", message=f"Finished {steps} steps; the model is in {directory.model}")


def _stopped(run: Run) -> AttemptEnded:
    if run.spec.mode == "evaluate":
        message = f"Stopped after {len(run.metrics_writer.evaluations)} evaluations"
        return AttemptEnded(outcome="Stopped", message=message)
    message = f"Stopped after step {run.step} of {run.inputs.total_steps}"
    if run.checkpointer and run.checkpointer.saved_step != run.step:
        message += f", without a new checkpoint: {run.checkpointer.error}"
    return AttemptEnded(outcome="Stopped", message=message)


def _rehearsal_verdict(run: Run) -> AttemptEnded:
    """Generates one more batch from the newest weights, on which the engine and the trainer must agree."""
    prompts = run.inputs.data.prompts
    if not (run.rollouts and run.learner and prompts):
        return rehearsal.verdict(run.step, [], [])
    request = RolloutRequest(prompts.take(0, run.spec.training.batch_size), group_size=1, seed=())
    stopwatch = Stopwatch(run.watchdog.advance, "the verdict")
    groups = loop.generate_with_newest_weights(run, run.rollouts, request, run.step, stopwatch)
    run.rollouts.offload_engines()
    samples = [sample for group in groups for episode in group.episodes for sample in episode.samples]
    return rehearsal.verdict(run.step, samples, run.learner.train_group.compute_logprobs(samples, "policy"))
