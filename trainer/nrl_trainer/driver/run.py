"""An attempt's parts and its training state, with the operations that the loop applies to them."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace

from nrl_api.storage.records import CheckpointManifest
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors import tracing
from nrl_trainer.actors.train_group import UpdateResult
from nrl_trainer.backends.protocol import PassAborted
from nrl_trainer.checkpointing.checkpointer import Checkpointer
from nrl_trainer.checkpointing.train_state import ReferenceSource, TrainState
from nrl_trainer.driver import throughput
from nrl_trainer.driver.background_evaluation import BackgroundEvaluation
from nrl_trainer.driver.batches import Batch
from nrl_trainer.driver.gpu_metrics import GpuMetrics
from nrl_trainer.driver.learner import Learner, StepResult
from nrl_trainer.driver.pass_supervisor import PassSupervisor, seconds_to_finish
from nrl_trainer.driver.schedule import StepSchedule
from nrl_trainer.driver.streaming import RolloutStream
from nrl_trainer.driver.teachers import Teachers
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.experience import Example
from nrl_trainer.metrics import definitions
from nrl_trainer.metrics.idle_time import IdleMeter
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.metrics.writer import MetricsWriter
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.resuming.resume_points import ResumePoint
from nrl_trainer.rewards.protocol import TrlTrainerState
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.stored_rollouts.rows import GeneratedRows
from nrl_trainer.stored_rollouts.writer import RolloutWriter

log = logging.getLogger(__name__)


class Run:
    """The one owner of the training state. Only `finish_step` changes it.

    Between steps, `state` describes what the train workers hold, so the two can be saved together at any time.
    """

    def __init__(
        self,
        inputs: RunInputs,
        directory: RunDirectory,
        reporter: Reporter,
        metrics_writer: MetricsWriter,
        rollout_writer: RolloutWriter,
        watchdog: Watchdog,
        state: TrainState,
        *,
        rollouts: RolloutManager | None,
        learner: Learner | None,
        checkpointer: Checkpointer | None,
        resume_point: ResumePoint | None = None,
        teachers: Teachers | None = None,
    ) -> None:
        self.spec = inputs.spec
        self.inputs = inputs
        self.directory = directory
        self.reporter = reporter
        self.metrics_writer = metrics_writer
        self.rollout_writer = rollout_writer
        self.watchdog = watchdog
        self.rollouts = rollouts  # None if the run has no engines.
        self.learner = learner  # None if it has no train workers.
        self.checkpointer = checkpointer  # None if its weights do not change.
        self.resume_point = resume_point  # The checkpoint that the train workers loaded, if any.
        self._teachers = teachers
        self.schedule = StepSchedule(inputs)
        self.stream: RolloutStream | None = None
        if rollouts and self.spec.mode == "train" and self.spec.rollout.max_staleness:
            self.stream = RolloutStream(self.spec, rollouts, inputs.scorer)
        self.background_evaluation: BackgroundEvaluation | None = None  # The one under way.
        self._error_while_learning: Exception | None = None
        self._state = state
        # False while the train workers work. It stays so after a failure, and after a step that was aborted with some
        # of its updates applied.
        self._workers_match_state = True
        self._mfu_meter = throughput.MfuMeter.of(learner.train_group) if learner and self.spec.learns else None
        self._micro_batch_seconds = 0.0  # In the last step's slowest pass.
        self._gpu_metrics = GpuMetrics(self.spec, learner.train_group.workers if learner else [], rollouts)
        self._idle_meter = IdleMeter(self.spec)
        reporter.set_total_steps(self.total_steps)

    @property
    def state(self) -> TrainState:
        return self._state

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self._state.step

    @property
    def total_steps(self) -> int:
        return self.schedule.total_steps(self._state)

    @property
    def can_save(self) -> bool:
        """Whether the train workers are idle and hold `state`. After a failure, some may be stuck in a collective."""
        return self._workers_match_state and not (self.rollouts and self.rollouts.is_syncing)

    def trainer_state(self, step: int) -> TrlTrainerState:
        """Returns what reward functions are told of the run's progress, for the weights after `step` steps."""
        prompts = self.inputs.data.prompts
        is_warming_up = step < self.schedule.warm_up_steps  # The cursor then counts other rows.
        epoch = self._state.cursor / len(prompts) if prompts and not is_warming_up else 0.0
        return TrlTrainerState(global_step=step, max_steps=self.total_steps, epoch=epoch)

    def time_next_step(self) -> Stopwatch:
        return Stopwatch(self.watchdog.advance, f"step {self.step + 1}")

    def trace_if_due(self) -> AbstractContextManager[None]:
        """Returns a context that profiles the workers, if the next step is one of `training.traceSteps`."""
        if self.step + 1 not in (self.spec.training.trace_steps or ()):
            return nullcontext()
        train_workers = self.learner.train_group.workers if self.learner else []
        engines = self.rollouts.engines if self.rollouts else []
        return tracing.traced(train_workers, engines, self.directory.traces(self.step + 1))

    def write_to_buffer(self, batch: Batch, stopwatch: Stopwatch) -> None:
        """Keeps the next step's groups for other runs, if the run has a buffer."""
        if self.inputs.buffer and self.spec.mode != "learn" and batch.groups:
            with stopwatch.phase("buffer"):
                self.inputs.buffer.put(self.step + 1, batch.groups)

    def collect_rollouts(self, seconds: float) -> bool:
        """Waits up to `seconds` for the groups that are under way in the background. Returns whether any work ended."""
        has_advanced = False
        if self.background_evaluation and self.background_evaluation.is_generating:
            has_advanced = self.background_evaluation.collect(seconds)
            seconds = 0
        if self.stream:
            has_advanced |= self.stream.collect(seconds)
        return has_advanced

    def raise_error_of_rollouts(self) -> None:
        """Raises the error that the rollouts met while the last step was learning, if there was one."""
        if self._error_while_learning:
            raise self._error_while_learning

    def learn(self, batch: Batch, stopwatch: Stopwatch) -> StepResult:
        """Trains on the batch, if the run learns. A stop aborts a step that would not end within the grace period."""
        if not (self.learner and self.checkpointer):
            return StepResult({})
        groups = batch.groups
        if self._teachers and groups:
            with stopwatch.phase("score"), self.watchdog.interruptible():
                groups = self._teachers.score(groups)
        seconds_after_stop = seconds_to_finish(self.spec.checkpoints)
        supervisor = PassSupervisor(
            self.watchdog, seconds_after_stop, self.checkpointer.covers(self.step), self._collect_while_learning
        )
        with stopwatch.phase("learn"):
            if self.rollouts:
                self.rollouts.offload_engines()
            self._workers_match_state = False
            learner = replace(self.learner, total_steps=self.total_steps).observed_by(supervisor)
            try:
                result = learner.train(groups, batch.examples, self._state)
            except PassAborted:
                log.info("Gave up step %d, whose learning would not have ended in time", self.step + 1)
                self._workers_match_state = not supervisor.has_updated
                self.watchdog.interrupt()
        self._micro_batch_seconds = max(model_pass.micro_batch_seconds for model_pass in supervisor.passes)
        if self._mfu_meter:
            result.metrics["mfu"] = self._mfu_meter.mfu(supervisor.passes, stopwatch.seconds("learn"))
        return result

    def measure_loss(self, examples: Sequence[Example]) -> UpdateResult:
        """Returns the SFT or DPO loss without an update. A stop aborts it at the next micro-batch."""
        assert self.learner, "SFT and DPO have train workers"
        self._workers_match_state = False
        try:
            result = self.learner.observed_by(PassSupervisor(self.watchdog)).supervised_update(examples, lr=None)
        except PassAborted:
            self._workers_match_state = True
            self.watchdog.interrupt()
        self._workers_match_state = True
        return result

    def finish_step(self, batch: Batch, result: StepResult, stopwatch: Stopwatch) -> None:
        """Moves the training state past the step, and reports the step's metrics."""
        timings = stopwatch.metrics()
        state = replace(
            self._state.with_updates(result.policy_updates, result.critic_updates),
            step=self.step + 1,
            cursor=batch.next_cursor,
            curriculum=batch.next_curriculum,
            passed_over=batch.passed_over,
            expert_cursor=self._state.expert_cursor + (len(batch.examples) if batch.groups else 0),
            trained_seconds=self._state.trained_seconds + timings["stepSeconds"],
        )
        self._state = state
        if self.learner and state.step == self.schedule.warm_up_steps:
            self.learner.train_group.reset_optimizer()
            reference: ReferenceSource | None = "stored" if self.spec.algorithm.has_reference else None
            self._state = replace(state, cursor=0, updates=0, reference=reference)

        metrics = batch.metrics | result.metrics | timings | {"rows": batch.next_cursor, "tokens": batch.tokens}
        num_engines = len(self.rollouts.engines) if self.rollouts else 0
        num_gpus = throughput.gpu_count(self.spec, num_engines)
        metrics["tokensPerSecondPerGpu"] = metrics["tokens"] / metrics["stepSeconds"] / num_gpus
        metrics |= self._gpu_metrics.take()
        num_replays = self.rollouts.take_replays() if self.rollouts else 0
        if num_replays or definitions.reports_replays(self.spec):
            metrics["replays"] = num_replays
        if not self.spec.has_training_rewards:
            metrics = definitions.without_rewards(metrics)
        self.metrics_writer.add(self.step, metrics, definitions.sample_records(batch.groups, self.spec))
        rows = GeneratedRows(self.step, "train", batch.generated, batch.scored, batch.groups, result.advantages)
        self.rollout_writer.add(rows)
        self.reporter.set_total_steps(self.total_steps)
        idle = self._idle_meter.add_step(
            timings, num_engines, self.rollouts.take_busy_seconds() if self.rollouts else 0
        )
        self.reporter.step(self.metrics_writer.rows, state.trained_seconds, idle)
        self._workers_match_state = True

    def save(self, *, wait: bool) -> None:
        """Begins a checkpoint of the last finished step. A run that does not learn resumes from its metrics alone."""
        self.rollout_writer.flush()
        if not self.checkpointer:
            self.metrics_writer.flush()
            return
        self.watchdog.advance(f"saving step {self.step}")
        last_row = self.metrics_writer.rows[-1] if self.metrics_writer.rows else {}
        step_metrics = {name: value for name, value in last_row.items() if name != "step"}
        manifest = CheckpointManifest(
            **asdict(self._state),
            metrics=step_metrics | self.metrics_writer.evaluation(self.step),
            identity=self.inputs.identity(self._state.cursor),
            model_commit=self.inputs.model.commit,
            hub_commits=self.inputs.hub_commits or None,
        )
        stages = self.spec.training.parallelism.pipeline  # A stop waits for a micro-batch to go through them all.
        # The step that is being evaluated may turn out to be the best.
        spared_steps = [self.background_evaluation.step] if self.background_evaluation else []
        self.checkpointer.save(manifest, stages * self._micro_batch_seconds, wait=wait, spared_steps=spared_steps)

    def save_if_requested(self) -> None:
        """Reports a save that has ended, and begins one that a user asks for, unless the trainer is offloaded."""
        if not self.checkpointer:
            return
        self.checkpointer.poll()
        if not self._offloads_trainer and self.checkpointer.is_requested(self.step):
            self.save(wait=False)

    def wait_for_save_before_offloading(self, stopwatch: Stopwatch) -> None:
        """Waits for the save under way, which reads the host buffer that the trainer is about to be offloaded to.

        The weight sync would wait for it too, but could time out doing so.
        """
        if self.checkpointer and self._offloads_trainer:
            self.watchdog.advance("waiting for the save under way")
            with stopwatch.between_steps("save"):
                self.checkpointer.wait()

    def halt_and_save(self) -> None:
        """Stops all generation, and saves the last finished step if the train workers still hold it."""
        if self.rollouts:
            self.rollouts.halt()
        if self._workers_match_state:
            self.save(wait=True)
        elif self.checkpointer:  # Only a save that began before the aborted step is sound.
            self.checkpointer.wait()

    def close(self) -> None:
        if self.rollouts:
            self.rollouts.close()

    def _collect_while_learning(self) -> None:
        """Lets waiting work take the place of what has ended. An error must not cost the step under way."""
        if self._error_while_learning:
            return
        try:
            self.collect_rollouts(seconds=0)
        except Exception as error:  # noqa: BLE001 - `raise_error_of_rollouts` raises it
            self._error_while_learning = error

    @property
    def _offloads_trainer(self) -> bool:
        return bool(self.rollouts and self.rollouts.offloads_trainer)
