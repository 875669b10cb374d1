"""One attempt's parts, and the verbs that the loop applies to them."""

import logging
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from nrl_api.run_directory import RunDirectory
from nrl_api.spec import Spec
from nrl_trainer.algorithms import grpo
from nrl_trainer.backends.protocol import Update
from nrl_trainer.data.prompts import Prompt, Prompts
from nrl_trainer.policy import Policy
from nrl_trainer.pretrained import Pretrained
from nrl_trainer.report import Report
from nrl_trainer.rewards.scoring import Group, Scored, Scorer
from nrl_trainer.rollouts import Rollouts
from nrl_trainer.samples import Request, Sample, derive_seed
from nrl_trainer.sync import WeightSync

log = logging.getLogger(__name__)


@dataclass
class Run:
    spec: Spec
    directory: RunDirectory
    report: Report
    model: Pretrained
    prompts: Prompts
    scorer: Scorer
    policy: Policy
    rollouts: Rollouts
    weights: WeightSync
    step: int = 0  # Finished steps, which is also the version of the trainer's weights.
    cursor: int = 0
    saved_step: int = 0
    engine_version: int | None = None
    requested: deque[list[Prompt]] = field(default_factory=deque)  # For the next steps, in order.

    def restore(self, step: int, cursor: int) -> None:
        self.report.doing(f"Resuming from the checkpoint of step {step}")
        self.policy.load(Path(self.directory.checkpoints()[0].path), step)
        self.step, self.cursor, self.saved_step = step, cursor, step

    def sync(self) -> None:
        if self.engine_version is None or self.step % self.spec.rollout.weight_sync.every_steps == 0:
            self.weights.to_engines(version=self.step)
            self.engine_version = self.step

    def request_ahead(self) -> None:
        """Asks for every batch that the engines' weights are fresh enough for. Without staleness, that is one."""
        assert self.engine_version is not None, "a sync comes first"
        training, size = self.spec.training, self.spec.algorithm.group_size
        last = min(self.engine_version + 1 + self.spec.rollout.max_staleness, training.steps)
        for step in range(self.step + 1 + len(self.requested), last + 1):
            prompts = self.prompts.take(self.cursor + len(self.requested) * training.batch_size, training.batch_size)
            requests = [
                [Request(prompt.tokens, derive_seed(training.seed, step, row, sample)) for sample in range(size)]
                for row, prompt in enumerate(prompts)
            ]
            self.rollouts.submit(step, requests)
            self.requested.append(prompts)

    def take(self) -> list[Group]:
        """Waits for the next step's replies."""
        batch = self.rollouts.collect(self.step + 1)
        oldest = min(reply.weight_version for replies in batch for reply in replies)
        if self.step - oldest > self.spec.rollout.max_staleness:
            raise RuntimeError(f"an engine sampled for step {self.step + 1} with the weights of step {oldest}")
        decode = self.model.tokenizer.decode
        return [
            Group(prompt, replies, [decode(reply.tokens, skip_special_tokens=True) for reply in replies])
            for prompt, replies in zip(self.requested.popleft(), batch, strict=True)
        ]

    def learn(self, scored: list[Scored]) -> Update:
        self.weights.to_trainer()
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

    def save(self) -> None:
        if self.saved_step == self.step:
            return
        with self.directory.new_checkpoint(self.step, self.cursor) as folder:
            self.policy.save(folder)
        self.saved_step = self.step
        self.directory.prune(self.spec.checkpoints.keep)
        log.info("Saved the checkpoint of step %d", self.step)
        self.report.checkpoints()

    def export(self) -> None:
        self.report.doing("Exporting the model")
        with self.directory.new_model(self.step) as folder:
            self.policy.export(folder)
            self.model.save_all_but_weights(folder, self.policy.config.precision)
