"""One attempt's parts, and the verbs that the loop applies to them."""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from nrl_api import places
from nrl_api.run_directory import RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_api.stored import Manifest
from nrl_trainer import metrics, tracing
from nrl_trainer.batches import Batch, Batches
from nrl_trainer.checks import Inputs
from nrl_trainer.evaluation import Evaluator
from nrl_trainer.explorer import Explorer
from nrl_trainer.journal import Journal
from nrl_trainer.learner import Learner
from nrl_trainer.position import Position
from nrl_trainer.report import Report
from nrl_trainer.resume import Origin
from nrl_trainer.saving import Saver
from nrl_trainer.stopwatch import Stopwatch
from nrl_trainer.watch import Watch


@dataclass
class Run:
    spec: TrainingSpec
    directory: RunDirectory
    report: Report
    journal: Journal
    watch: Watch
    inputs: Inputs
    position: Position
    explorer: Explorer | None  # Without it, the run has no engines.
    learner: Learner | None  # No ranks.
    saver: Saver | None  # Weights that do not change.
    origin: Origin | None  # What the ranks have loaded.
    busy: bool = False  # From when the ranks begin until the step is recorded. Stays true after a failure.

    def __post_init__(self) -> None:
        self.batches = Batches(self.spec, self.inputs, self.explorer, self._while_starved)
        self._evaluator = Evaluator(self.spec, self.inputs.data, self.explorer, self.learner, self.watch)
        self._starved_at: int | None = None
        if self.explorer:
            self.explorer.meanwhile = self._while_waiting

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
                self.inputs.buffer.put(self.step + 1, [replace(each, limit=self.inputs.limit) for each in batch.groups])

    def learn(self, batch: Batch, clock: Stopwatch) -> dict[str, float]:
        if not (self.learner and self.spec.learns):
            return {}
        with clock.phase("learn"):
            if self.explorer:
                self.explorer.engines.make_way()
            self.busy = True
            return self.learner.learn(batch.groups, batch.examples, self.position)

    def record(self, batch: Batch, found: dict[str, float]) -> None:
        position = self.position
        position.step, position.cursor = position.step + 1, batch.cursor
        position.expert_cursor += len(batch.examples) if batch.groups else 0
        position.trained_seconds += found["stepSeconds"]
        if self.learner and self.spec.warm_up and self.step == self.spec.warm_up.steps:
            self.learner.policy.start_afresh()
            position.cursor = position.updates = 0
            position.reference = "stored" if self.spec.algorithm.has_reference else None
        row = batch.metrics | found | {"rows": batch.cursor, "tokens": batch.tokens}
        self.journal.add(self.step, row, metrics.samples(batch.groups, self.spec))
        self.report.step(self.journal.rows, position.trained_seconds)
        self.busy = False

    def evaluate_if_due(self, clock: Stopwatch) -> None:
        """The ends of the warm-up and of the run count too. One that a stop cut short is due again on resuming."""
        ends = (self.inputs.steps, self.spec.warm_up and self.spec.warm_up.steps)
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
            if self.saver.is_asked_for(self.step) or self.saver.is_due(self.step) or contends:
                self.save(wait=self.step == self.inputs.steps)

    def save(self, *, wait: bool) -> None:
        if not self.saver:
            self.journal.flush()  # It is all that such a run goes on from.
            return
        self.watch.advance(f"saving step {self.step}")
        last = self.journal.rows[-1] if self.journal.rows else {}
        manifest = Manifest(
            **asdict(self.position),
            metrics={name: value for name, value in last.items() if name != "step"}
            | self.journal.evaluation(self.step),
            identity=self.inputs.identity(self.position.cursor),
            model_commit=self.inputs.model.commit,
        )
        self.saver.save(manifest, wait=wait)

    def export(self) -> None:
        assert self.saver
        self.watch.advance("exporting the model")
        self.report.doing("Exporting the model")
        with self.directory.new_model(self.step, self.saver.attempt) as folder:
            self.saver.policy.export(folder)
            self.write_model_files(folder)

    def write_model_files(self, folder: Path) -> None:
        assert self.saver
        with tempfile.TemporaryDirectory() as small:
            self.inputs.model.save_all_but_weights(Path(small), self.saver.policy.config.precision)
            for file in filter(Path.is_file, Path(small).rglob("*")):
                places.replace(folder / str(file.relative_to(small)), file.read_bytes())

    def close(self) -> None:
        if self.explorer:
            self.explorer.sampler.close()

    def _while_waiting(self) -> None:
        if self.saver:
            self.saver.settle()
            if not (self.explorer and self.explorer.engines.hold_the_devices) and self.saver.is_asked_for(self.step):
                self.save(wait=False)

    def _while_starved(self) -> None:
        if self._starved_at != self.step:
            self._starved_at = self.step
            self.report.doing(f"Waiting for the buffer to hold the batch of step {self.step + 1}")
        self.watch.check()
        self._while_waiting()
