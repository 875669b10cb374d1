"""Starts an attempt's workers, and brings them to where the run stands."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import ray
from ray import cloudpickle

from nrl_api.errors import UserError
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage.checkpoints import CheckpointDamaged, StoredCheckpoint
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors import download_relay, reward_actors
from nrl_trainer.actors.heartbeat import Address
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.checkpointing import resume
from nrl_trainer.checkpointing.checkpointer import Checkpointer
from nrl_trainer.checkpointing.resume import ResumePoint
from nrl_trainer.driver import start_workers
from nrl_trainer.driver.learner import Learner
from nrl_trainer.driver.root_cause import RootCauseFinder
from nrl_trainer.driver.run import Run
from nrl_trainer.driver.state import TrainState
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.hub.download_progress import DownloadReporter, pods_fetch_models
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.writer import MetricsWriter
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.rollout.generators import Generators
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.single_turn import Sampler, SingleTurnSampler

log = logging.getLogger(__name__)


@contextmanager
def using(directory: RunDirectory) -> Iterator[None]:
    """Wrong keys or rights are the user's to mend. An outage, which the cause shows, is still tried again."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot use the run directory {directory.path}: {error}") from error


def begin(
    assignment: TrainingJobConfig,
    channel: Channel,
    watch: Watchdog,
    report: Reporter,
    inputs: RunInputs,
    record: RunRecord,
    inquest: RootCauseFinder,
) -> Run:
    spec = assignment.spec
    number = assignment.attempt
    directory = RunDirectory(assignment.run_directory)
    with using(directory):
        resume.pin(directory, inputs.hub_commits)
    has_begun = threading.Event()
    relay = _relay_downloads(channel, watch, has_begun) if pods_fetch_models(assignment) else None
    loaded = [name for name, has in (("the trainer", spec.has_train_workers), ("the engines", spec.has_engines)) if has]
    report.set_message(f"Loading the model into {' and '.join(loaded)}")
    while not inquest.crew.has_code():
        time.sleep(0.1)
    policy, engines = start_workers.start(assignment, inputs.model, inputs.critic, inquest, report.set_message, relay)
    explorer = _explorer(assignment, inputs, engines, inquest, watch, report, relay) if engines else None
    learner = _learner(spec, inputs, policy) if policy else None

    origin, position = (
        _restore_first_intact(spec, directory, inputs, policy, report) if policy else (None, TrainState())
    )
    if spec.mode == "generate" and (rows := directory.metrics()):
        seconds = sum(row["stepSeconds"] for row in rows)
        position = TrainState(int(rows[-1]["step"]), int(rows[-1]["rows"]), trained_seconds=seconds)
        resume.require_steps(inputs.total_steps, position.step)
    report.warn("CheckpointDamaged", resume.damage_warning(directory, position.step))
    report.checkpoints()
    resume.begin(directory, record, assignment, position.step, origin)
    if spec.learns:
        resume.rewind(directory, position.step, origin)
    elif spec.mode == "generate":
        directory.rewind(position.step)
    journal = MetricsWriter(directory, number, directory.metrics(), directory.evaluations())
    if inputs.buffer and spec.mode != "learn":
        inputs.buffer.begin(inputs.model.vocabulary_digest, position.step)

    borrowed = bool(origin and origin.foreign)
    saver = None
    if policy and spec.learns:
        saved = None if borrowed else position.step
        rules = spec.checkpoints.model_copy(update={"best": spec.best_checkpoint})
        saver = Checkpointer(rules, number, directory, journal, policy, report, channel, saved)
    run = Run(spec, directory, report, journal, watch, inputs, position, explorer, learner, saver, origin)
    if saver:
        with using(directory):
            run.prepare_export()
    watch.advance()
    has_begun.set()
    report.begin(position.step, journal.rows, journal.evaluations, position.trained_seconds)
    if saver and borrowed:
        run.save(wait=False)  # The other run may prune its own.
    return run


def load_weights(spec: TrainingSpec, policy: TrainGroup, stored: StoredCheckpoint) -> None:
    """To measure them, against the reference that they were trained with."""
    policy.load(
        stored.folder,
        CheckpointContents(reference=spec.algorithm.has_reference and stored.manifest.reference == "stored"),
    )


def _relay_downloads(channel: Channel, watch: Watchdog, has_begun: threading.Event) -> Address:
    """Returns the address to which workers report their downloads."""
    report_download = DownloadReporter(channel)

    def on_download(name: str, received: int) -> None:
        report_download(name, received)
        if has_begun.is_set():  # The loop may be waiting for an engine in a new pod. Before, nothing counts as a stall.
            watch.advance()

    return download_relay.start(ray.util.get_node_ip_address(), on_download)


def _restore_first_intact(
    spec: TrainingSpec, directory: RunDirectory, inputs: RunInputs, policy: TrainGroup, report: Reporter
) -> tuple[ResumePoint | None, TrainState]:
    """Most of a checkpoint is checked while it is loaded, so damage may show when the ranks hold a part of it."""
    for origin in resume.origins(directory, spec):
        if damaged_files := policy.damaged_files(origin.stored):
            resume.pass_over(origin, damaged_files[0])
            continue
        try:
            return origin, _restore(spec, inputs, policy, origin, report)
        except CheckpointDamaged as damage:
            resume.pass_over(origin, damage.file_name)
            policy.reset()
    return None, _restore(spec, inputs, policy, None, report)


def _restore(
    spec: TrainingSpec, inputs: RunInputs, policy: TrainGroup, origin: ResumePoint | None, report: Reporter
) -> TrainState:
    algorithm = spec.algorithm
    fresh = TrainState(critic_updates=0 if spec.algorithm.has_critic else None)
    if not origin:
        return fresh
    resume.require_fit(origin, inputs.identity(origin.stored.manifest.cursor), inputs.total_steps)
    where = str(origin.stored.folder) if origin.foreign else f"the checkpoint of step {origin.step}"
    report.set_message(f"Beginning with the weights of {where}" if origin.weights_only else f"Resuming from {where}")
    if not spec.learns:
        load_weights(spec, policy, origin.stored)
        return fresh
    position = replace(fresh, reference=None) if origin.weights_only else TrainState.of(origin.stored.manifest)
    if origin.foreign:
        position.trained_seconds = 0
    if position.reference == "stored" and not algorithm.has_reference:
        position.reference = None
    policy.load(origin.stored.folder, CheckpointContents() if origin.weights_only else position.contents)
    if algorithm.has_reference and not position.reference:
        log.info("The weights that this attempt begins with are the reference")
        policy.snapshot_reference()
        position.reference = "stored"
    return position


def _explorer(
    assignment: TrainingJobConfig,
    inputs: RunInputs,
    engines: Generators,
    inquest: RootCauseFinder,
    watch: Watchdog,
    report: Reporter,
    relay: Address | None,
) -> RolloutManager:
    spec = assignment.spec
    reward_actors.start(assignment, inputs.scorer, inquest.crew, report.set_message, relay)
    sampler: Sampler = SingleTurnSampler(
        engines.rollouts, inputs.model.tokenizer, spec.data.reply_prefix, inputs.model.stop_tokens
    )
    if inputs.workflow:
        from nrl_trainer.rollout.workflows.scheduler import EpisodeScheduler

        sampler = EpisodeScheduler(inputs.workflow, spec, engines.rollouts, inputs.data.chat, inputs.model.max_length)
    return RolloutManager(spec, engines, sampler, inputs.scorer, watch)


def _learner(spec: TrainingSpec, inputs: RunInputs, policy: TrainGroup) -> Learner:
    if spec.algorithm.functions:
        _send_by_value(inputs.project)
    return Learner(spec, inputs.algorithm_fns, policy, inputs.length_limit, inputs.total_steps)


def _send_by_value(project: Path) -> None:
    """The trainer's pods do not have the project, so a loss travels with all that it uses from there."""
    for name, module in list(sys.modules.items()):
        top = project / name.partition(".")[0]
        file = Path(vars(module).get("__file__") or "/")
        if file.is_relative_to(top) or file == top.with_suffix(".py"):
            cloudpickle.register_pickle_by_value(module)
