"""One attempt's parts, and the verbs that the loop applies to them."""

import logging
import tempfile
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from nrl_api.spec.root import TrainingSpec
from nrl_api.storage import fs
from nrl_api.storage.model_export import ModelFolder
from nrl_api.storage.ownership import ForeignFileError
from nrl_api.storage.records import CheckpointManifest
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.backends.protocol import PassAborted
from nrl_trainer.checkpointing.checkpointer import Checkpointer
from nrl_trainer.checkpointing.resume import ResumePoint
from nrl_trainer.driver.batches import Batch, Batches
from nrl_trainer.driver.evaluation import Evaluator
from nrl_trainer.driver.learner import Learner
from nrl_trainer.driver.pass_supervisor import PassSupervisor, seconds_to_finish
from nrl_trainer.driver.state import TrainState
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.metrics import definitions, throughput, tracing
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.metrics.writer import MetricsWriter
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.rewards.protocol import TrainerState
from nrl_trainer.rollout.manager import RolloutManager

log = logging.getLogger(__name__)


@dataclass
class Run:
    spec: TrainingSpec
    directory: RunDirectory
    report: Reporter
    journal: MetricsWriter
    watch: Watchdog
    inputs: RunInputs
    position: TrainState
    explorer: RolloutManager | None  # Without it, the run has no engines.
    learner: Learner | None  # No ranks.
    saver: Checkpointer | None  # Weights that do not change.
    origin: ResumePoint | None  # What the ranks have loaded.
    # From when the ranks begin until the step is recorded. Stays true after a failure, and after a step that was given
    # up with some of its updates applied.
    busy: bool = False

    def __post_init__(self) -> None:
        self.batches = Batches(self.spec, self.inputs, self.explorer, self._while_starved)
        self._evaluator = Evaluator(self.spec, self.inputs.data, self.explorer, self.learner, self.watch)
        self._starved_at: int | None = None
        self._mfu_meter = throughput.MfuMeter.of(self.learner.policy) if self.learner and self.spec.learns else None
        self._micro_batch_seconds = 0.0  # Of the last step's slowest pass.
        if self.explorer:
            self.explorer.meanwhile = self._while_waiting
            self.explorer.trainer_state = self._trainer_state

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def can_save(self) -> bool:
        """Not if some ranks may be in the middle of a call that all make together."""
        return not (self.busy or self._evaluator.busy or (self.explorer and self.explorer.engines.syncing))

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.watch, f"step {self.step + 1}")

    def traced_if_due(self) -> AbstractContextManager[None]:
        if self.step + 1 not in (self.spec.training.trace_steps or ()):
            return nullcontext()
        ranks = self.learner.policy.ranks if self.learner else []
        engines = self.explorer.engines.rollouts.replicas if self.explorer else []
        return tracing.traced(ranks, engines, self.directory.traces(self.step + 1))

    def keep(self, batch: Batch, clock: Stopwatch) -> None:
        if self.inputs.buffer and self.spec.mode != "learn" and batch.groups:
            with clock.phase("buffer"):
                self.inputs.buffer.put(
                    self.step + 1, [replace(each, limit=self.inputs.length_limit) for each in batch.groups]
                )

    def learn(self, batch: Batch, clock: Stopwatch) -> dict[str, float]:
        if not (self.learner and self.saver):
            return {}
        supervisor = PassSupervisor(self.watch, seconds_to_finish(self.spec.checkpoints), self.saver.holds(self.step))
        with clock.phase("learn"):
            if self.explorer:
                self.explorer.engines.make_way()
            self.busy = True
            try:
                found = self.learner.observed_by(supervisor).learn(batch.groups, batch.examples, self.position)
            except PassAborted:
                log.info("Gave up step %d, whose learning would not have ended in time", self.step + 1)
                self.busy = supervisor.has_updated
                self.watch.interrupt()
        self._micro_batch_seconds = max(finished.micro_batch_seconds for finished in supervisor.passes)
        if self._mfu_meter:
            found["mfu"] = self._mfu_meter.mfu(supervisor.passes, clock.seconds("learn"))
        return found

    def record(self, batch: Batch, found: dict[str, float]) -> None:
        position = self.position
        position.step = position.step + 1
        position.cursor = batch.cursor
        position.expert_cursor += len(batch.examples) if batch.groups else 0
        position.trained_seconds += found["stepSeconds"]
        if self.learner and self.spec.warm_up and self.step == self.spec.warm_up.steps:
            self.learner.policy.reset_optimizer()
            position.cursor = position.updates = 0
            position.reference = "stored" if self.spec.algorithm.has_reference else None
        row = batch.metrics | found | {"rows": batch.cursor, "tokens": batch.tokens}
        engines = len(self.explorer.engines.rollouts.replicas) if self.explorer else 0
        row["tokensPerSecondPerGpu"] = row["tokens"] / row["stepSeconds"] / throughput.gpu_count(self.spec, engines)
        self.journal.add(self.step, row, definitions.sample_records(batch.groups, self.spec))
        self.report.step(self.journal.rows, position.trained_seconds)
        self.busy = False

    def wait_for_save_before_offloading(self, clock: Stopwatch) -> None:
        """A save reads the host buffer that the new weights go to. Within the sync, the wait could time it out."""
        if self.saver and self.explorer and self.explorer.engines.hold_the_devices:
            self.watch.advance("waiting for the save under way")
            with clock.before("save"):
                self.saver.settle(wait=True)

    def evaluate_if_due(self, clock: Stopwatch) -> None:
        """The ends of the warm-up and of the run count too. One that a stop cut short is due again on resuming."""
        ends = (self.inputs.total_steps, self.spec.warm_up and self.spec.warm_up.steps)
        due = self.step % self.spec.evaluation.every_steps == 0 or self.step in ends
        if not self.spec.data.eval:
            return
        with clock.before("evaluate"):  # In every step, or a mean would be of the others alone.
            if due and not self.journal.evaluation(self.step):
                self.evaluate(self.step)
                if self.saver and self.step:
                    self.saver.add_metrics(self.step, self.journal.evaluation(self.step))

    def evaluate(self, step: int) -> None:
        self.report.evaluating(step)
        found = self._evaluator.evaluate(step)
        self.journal.add_evaluation(step, found)
        self.report.evaluation(step, self.journal.evaluations)

    def save_if_due(self, clock: Stopwatch) -> None:
        if not self.saver:
            return
        with clock.before("save"):
            self.saver.settle()
            best = self.spec.checkpoints.best
            contends = best and best.metric in self.journal.evaluation(self.step)
            is_due = self.saver.is_due(self.step) or contends or self._next_step_needs_a_checkpoint()
            if self.saver.is_asked_for(self.step) or is_due:
                self.save(wait=self.step == self.inputs.total_steps)
        self.saver.give_up_if_hopeless(self.spec.deadlines.stall_seconds)

    def save(self, *, wait: bool) -> None:
        if not self.saver:
            self.journal.flush()  # It is all that such a run goes on from.
            return
        self.watch.advance(f"saving step {self.step}")
        last = self.journal.rows[-1] if self.journal.rows else {}
        manifest = CheckpointManifest(
            **asdict(self.position),
            metrics={name: value for name, value in last.items() if name != "step"}
            | self.journal.evaluation(self.step),
            identity=self.inputs.identity(self.position.cursor),
            model_commit=self.inputs.model.commit,
            hub_commits=self.inputs.hub_commits or None,
        )
        stages = self.spec.training.parallelism.pipeline  # A stop waits for a micro-batch to go through them all.
        self.saver.save(manifest, stages * self._micro_batch_seconds, wait=wait)

    def export(self) -> None:
        assert self.saver
        self.watch.advance("exporting the model")
        self.report.set_message("Exporting the model")
        small_files = self._small_files()
        with self.directory.new_model(self.step, self.saver.attempt, list(small_files)) as folder:
            self.saver.policy.export(folder)
            for name, data in small_files.items():
                fs.make_folder((folder / name).parent)
                with fs.writing(folder / name) as stream:
                    stream.write(data)

    def prepare_export(self) -> None:
        """Writes `model-files`, and finds out now, and not after the last step, if someone's files are in the way."""
        small_files = self._small_files()
        ModelFolder(self.directory.model).require_no_foreign_files(list(small_files))
        for name, data in small_files.items():
            with suppress(ForeignFileError):
                self.directory.owned.write(self.directory.model_files / name, data)

    def _small_files(self) -> dict[str, bytes]:
        """Returns the model's files other than its weights, by their paths."""
        assert self.saver
        with tempfile.TemporaryDirectory() as folder:
            self.inputs.model.save_all_but_weights(Path(folder), self.saver.policy.config.export_precision)
            return {name: Path(folder, name).read_bytes() for name in fs.sizes(Path(folder))}

    def close(self) -> None:
        if self.explorer:
            self.explorer.sampler.close()

    def _trainer_state(self, step: int) -> TrainerState:
        prompts = self.inputs.data.prompts
        is_warming_up = self.spec.warm_up and step < self.spec.warm_up.steps  # The cursor is then in other rows.
        epoch = self.position.cursor / len(prompts) if prompts and not is_warming_up else 0.0
        return TrainerState(global_step=step, max_steps=self.inputs.total_steps, epoch=epoch)

    def _next_step_needs_a_checkpoint(self) -> bool:
        """After the first of several updates, a stop can give up a long step only if the step before is saved."""
        algorithm = self.spec.algorithm
        warm_up_steps = self.spec.warm_up.steps if self.spec.warm_up else 0
        has_several_updates = algorithm.has_critic or algorithm.updates.passes * algorithm.updates.mini_batches > 1
        if not has_several_updates or self.step < warm_up_steps:
            return False
        if self.step == warm_up_steps:
            return True  # The warm-up does not tell how long the steps after it take.
        return self.journal.rows[-1]["learnSeconds"] > seconds_to_finish(self.spec.checkpoints)

    def _while_waiting(self) -> None:
        if self.saver:
            self.saver.settle()
            if not (self.explorer and self.explorer.engines.hold_the_devices) and self.saver.is_asked_for(self.step):
                self.save(wait=False)

    def _while_starved(self) -> None:
        if self._starved_at != self.step:
            self._starved_at = self.step
            self.report.set_message(f"Waiting for the buffer to hold the batch of step {self.step + 1}")
        self.watch.check()
        self._while_waiting()
