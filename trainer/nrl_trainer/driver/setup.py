"""Builds an attempt's `Run`: it starts the workers, and brings them and the run directory to where the run stands."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray import cloudpickle

from nrl_api.errors import UserError
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors import download_relay, reward_actors
from nrl_trainer.actors.heartbeat import Address
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.checkpointing import export
from nrl_trainer.checkpointing.checkpointer import Checkpointer
from nrl_trainer.checkpointing.restore import restore_newest_intact
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver import sampling
from nrl_trainer.driver.learner import Learner
from nrl_trainer.driver.root_cause import RootCauseFinder
from nrl_trainer.driver.run import Run
from nrl_trainer.driver.start_workers import RolloutEngines, start_workers
from nrl_trainer.driver.teachers import Teachers
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.hub.download_progress import DownloadReporter, pods_fetch_models
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.writer import MetricsWriter
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.resuming import experiment, resume_points, run_record
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.sampler import Sampler
from nrl_trainer.stored_rollouts.writer import RolloutWriter

_CODE_POLL_SECONDS = 0.1


@contextmanager
def explaining_storage_errors(directory: RunDirectory) -> Iterator[None]:
    """Turns wrong keys or rights into a `UserError`. An outage, which its cause shows, is still tried again."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot use the run directory {directory.path}: {error}") from error


def start_run(
    job_config: TrainingJobConfig,
    channel: Channel,
    watchdog: Watchdog,
    reporter: Reporter,
    inputs: RunInputs,
    record: RunRecord,
    root_cause_finder: RootCauseFinder,
    adjusted_spec: TrainingSpec,
) -> Run:
    """Returns the run, ready for its next step. Its workers get `adjusted_spec`, which has its memory adjustments."""
    spec = job_config.spec
    directory = RunDirectory(job_config.run_directory)
    node_agents = root_cause_finder.node_agents
    with explaining_storage_errors(directory):
        run_record.pin_commits(directory, inputs.hub_commits)

    training_began = threading.Event()
    relay = _relay_downloads(channel, watchdog, training_began) if pods_fetch_models(job_config) else None
    parts = {"the trainer": spec.has_train_workers, "the engines": spec.has_engines}
    sandboxes = sampling.start_sandboxes(job_config)
    reporter.set_message(f"Loading the model into {' and '.join(name for name, exists in parts.items() if exists)}")
    while not node_agents.has_code():
        time.sleep(_CODE_POLL_SECONDS)
    episode_workers = sampling.start_episode_workers(job_config, inputs, sandboxes, node_agents)
    train_group, engines = start_workers(
        job_config, adjusted_spec, inputs.model, inputs.critic, root_cause_finder, relay
    )
    rollouts = None
    teachers = None
    if engines or spec.auxiliary_models:
        models = reward_actors.start(
            job_config, inputs.scorer, node_agents, reporter.set_message, relay, sandboxes=sandboxes
        )
        if spec.teachers:
            teachers = Teachers(spec, models, inputs.model.vocab_size)
    if engines:
        sampler = sampling.make_sampler(inputs, engines.router, episode_workers, reporter.set_message)
        rollouts = _rollout_manager(inputs, engines, sampler, reporter)
    learner = _learner(inputs, train_group) if train_group else None

    resume_point = None
    state = TrainState()
    if train_group:
        resume_point, state = restore_newest_intact(directory, inputs, train_group, reporter)
    if spec.mode == "generate" and (rows := directory.metrics()):
        state = TrainState.from_metrics(rows)
        experiment.require_steps(inputs.total_steps, state.step)
    reporter.warn("CheckpointDamaged", resume_points.damage_warning(directory, state.step))
    reporter.checkpoints()
    run_record.record_start(directory, record, job_config, state.step, resume_point)
    if spec.learns:
        run_record.rewind(directory, state.step, resume_point)
    elif spec.mode == "generate":
        directory.rewind(state.step)
    metrics_writer = MetricsWriter(directory, job_config.attempt, directory.metrics(), directory.evaluations())
    with explaining_storage_errors(directory):
        rollout_writer = RolloutWriter(spec, directory, job_config.attempt)
        rollout_writer.rewind(state.step, [int(row["step"]) for row in metrics_writer.evaluations])
    if inputs.buffer and spec.mode != "learn":
        inputs.buffer.begin(inputs.model.vocabulary_digest, state.step)

    began_from_other_run = bool(resume_point and resume_point.foreign)
    checkpointer = None
    if train_group and spec.learns:
        settings = spec.checkpoints.model_copy(update={"best": spec.best_checkpoint})
        saved_step = None if began_from_other_run else state.step
        checkpointer = Checkpointer(
            settings, job_config.attempt, directory, metrics_writer, train_group, reporter, channel, saved_step
        )
        with explaining_storage_errors(directory):
            export.prepare_export(directory, inputs.model, train_group)
    run = Run(
        inputs,
        directory,
        reporter,
        metrics_writer,
        rollout_writer,
        watchdog,
        state,
        rollouts=rollouts,
        learner=learner,
        checkpointer=checkpointer,
        resume_point=resume_point,
        teachers=teachers,
    )
    watchdog.advance()
    training_began.set()
    reporter.begin(state.step, metrics_writer.rows, metrics_writer.evaluations, state.trained_seconds)
    if checkpointer and began_from_other_run:
        run.save(wait=False)  # The other run may prune its checkpoint.
    return run


def _relay_downloads(channel: Channel, watchdog: Watchdog, training_began: threading.Event) -> Address:
    """Returns the address to which workers report their downloads."""
    report_download = DownloadReporter(channel)

    def on_download(name: str, received_bytes: int) -> None:
        report_download(name, received_bytes)
        # The loop may be waiting for an engine in a new pod. Before training, nothing counts as a stall.
        if training_began.is_set():
            watchdog.advance()

    return download_relay.start(ray.util.get_node_ip_address(), on_download)


def _rollout_manager(
    inputs: RunInputs, engines: RolloutEngines, sampler: Sampler, reporter: Reporter
) -> RolloutManager:
    return RolloutManager(
        inputs.spec.rollout,
        engines.router,
        sampler,
        inputs.scorer,
        weight_sync=engines.weight_sync,
        pool=engines.pool,
        on_gpus=engines.on_gpus,
        set_message=reporter.set_message,
    )


def _learner(inputs: RunInputs, train_group: TrainGroup) -> Learner:
    if inputs.spec.algorithm.functions:
        _pickle_project_by_value(inputs.project)
    return Learner(inputs.spec, inputs.algorithm_fns, train_group, inputs.longest_length_limit, inputs.total_steps)


def _pickle_project_by_value(project: Path) -> None:
    """Makes a user's loss travel with all that it uses from the project, which the trainer's pods do not have."""
    for name, module in list(sys.modules.items()):
        package = project / name.partition(".")[0]
        file = Path(vars(module).get("__file__") or "/")
        if file.is_relative_to(package) or file == package.with_suffix(".py"):
            cloudpickle.register_pickle_by_value(module)
