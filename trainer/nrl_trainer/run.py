"""One attempt's parts, and the verbs that the loop applies to them."""

import random
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import torch

from nrl_api import places
from nrl_api.run_directory import RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_api.stored import Manifest
from nrl_trainer.algorithms import grpo
from nrl_trainer.backends.protocol import Update
from nrl_trainer.checks import Inputs
from nrl_trainer.data.prompts import Prompt
from nrl_trainer.generators import Generators
from nrl_trainer.journal import Journal
from nrl_trainer.policy import Policy
from nrl_trainer.report import Report, StepResult
from nrl_trainer.rewards.scoring import Group, Scored
from nrl_trainer.samples import Request, Sample, derive_seed
from nrl_trainer.saving import Saver
from nrl_trainer.watch import Watch


@dataclass
class Run:
    spec: TrainingSpec
    directory: RunDirectory
    report: Report
    journal: Journal
    watch: Watch
    inputs: Inputs
    policy: Policy
    engines: Generators
    saver: Saver
    step: int  # Finished steps, which is also the version of the trainer's weights.
    cursor: int
    trained_seconds: float
    learning: bool = False  # Until the step is recorded. Stays true after a failure.
    requested: deque[list[Prompt]] = field(default_factory=deque)  # For the next steps, in order.

    @property
    def can_save(self) -> bool:
        """Not if some ranks may be in the middle of a call that all make together."""
        return not self.learning and not self.engines.syncing

    def sync(self) -> None:
        self.engines.refresh(self.step, due=self.step % self.spec.rollout.weight_sync.every_steps == 0)

    def request_ahead(self) -> None:
        """Asks for every batch that the engines' weights are fresh enough for. Without staleness, that is one."""
        training, size = self.spec.training, self.spec.algorithm.group_size
        last = min(self.engines.version + 1 + self.spec.rollout.max_staleness, training.steps)
        for step in range(self.step + 1 + len(self.requested), last + 1):
            cursor = self.cursor + len(self.requested) * training.batch_size
            prompts = self.inputs.prompts.take(cursor, training.batch_size)
            requests = [
                [Request(prompt.tokens, derive_seed(training.seed, step, row, sample), row) for sample in range(size)]
                for row, prompt in enumerate(prompts)
            ]
            self.engines.rollouts.submit(step, requests)
            self.requested.append(prompts)

    def take(self) -> list[Group]:
        """Waits for the next step's replies."""
        batch = self.engines.rollouts.collect(self.step + 1, self._while_generating)
        oldest = min(reply.weight_version for replies in batch for reply in replies)
        if self.step - oldest > self.spec.rollout.max_staleness:
            raise RuntimeError(f"an engine sampled for step {self.step + 1} with the weights of step {oldest}")
        decode = self.inputs.model.tokenizer.decode
        return [
            Group(prompt, replies, [decode(reply.tokens, skip_special_tokens=True) for reply in replies])
            for prompt, replies in zip(self.requested.popleft(), batch, strict=True)
        ]

    def score(self, groups: list[Group]) -> list[Scored]:
        """A reward that draws random numbers gets the same ones after a resume."""
        seed = derive_seed(self.spec.training.seed, "rewards", self.step + 1) % 2**32
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        with self.watch.interruptible():
            return self.inputs.scorer.score(groups)

    def learn(self, scored: list[Scored]) -> Update:
        self.engines.make_way()
        self.learning = True
        update = self.policy.learn(
            [
                Sample(item.group.prompt.tokens, reply, advantage)
                for item in scored
                for reply, advantage in zip(item.group.replies, grpo.advantages(item.rewards), strict=True)
            ]
        )
        self.step += 1
        self.cursor += self.spec.training.batch_size
        return update

    def record(self, result: StepResult) -> None:
        self.trained_seconds += sum(result.seconds.values())
        self.journal.add(self.step, result.metrics(), result.samples())
        self.report.step(self.journal.rows, self.trained_seconds)
        self.learning = False

    def save_if_due(self) -> None:
        self.saver.settle()
        if self.saver.is_asked_for(self.step) or self.saver.is_due(self.step):
            self.save(wait=self.step == self.spec.training.steps)

    def save(self, *, wait: bool) -> None:
        self.watch.advance(f"saving step {self.step}")
        last = self.journal.rows[-1] if self.journal.rows else {}
        manifest = Manifest(
            step=self.step,
            cursor=self.cursor,
            trained_seconds=self.trained_seconds,
            metrics={name: value for name, value in last.items() if name != "step"},
            identity=self.inputs.identity,
            model_commit=self.inputs.model.commit,
        )
        self.saver.save(manifest, wait=wait)

    def export(self) -> None:
        self.watch.advance("exporting the model")
        self.report.doing("Exporting the model")
        with self.directory.new_model(self.step, self.saver.attempt) as folder:
            self.policy.export(folder)
            self.write_model_files(folder)

    def write_model_files(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as small:
            self.inputs.model.save_all_but_weights(Path(small), self.policy.config.precision)
            for file in filter(Path.is_file, Path(small).rglob("*")):
                places.replace(folder / str(file.relative_to(small)), file.read_bytes())

    def _while_generating(self, advanced: bool) -> None:
        if advanced:
            self.watch.advance()
        self.watch.check()
        self.saver.settle()
        if not self.engines.hold_the_devices and self.saver.is_asked_for(self.step):
            self.save(wait=False)
        self.engines.replenish(self.step)
