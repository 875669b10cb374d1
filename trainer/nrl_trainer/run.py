"""One attempt's parts, and the verbs that the loop applies to them."""

import logging
from dataclasses import dataclass
from pathlib import Path

from nrl_api.run_directory import RunDirectory
from nrl_api.spec import Spec
from nrl_trainer.algorithms import grpo
from nrl_trainer.backends.protocol import Update
from nrl_trainer.data.prompts import Prompts
from nrl_trainer.pretrained import Pretrained
from nrl_trainer.report import Report
from nrl_trainer.rewards.scoring import Group, Scored, Scorer
from nrl_trainer.samples import Request, Sample, derive_seed
from nrl_trainer.workers import Policy, Rollouts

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
    step: int = 0
    cursor: int = 0
    saved_step: int = 0

    def restore(self, step: int, cursor: int) -> None:
        self.report.doing(f"Resuming from the checkpoint of step {step}")
        self.policy.load(Path(self.directory.checkpoints()[0].path))
        self.step, self.cursor, self.saved_step = step, cursor, step
        self.sync()

    def generate(self) -> list[Group]:
        training, size = self.spec.training, self.spec.algorithm.group_size
        prompts = self.prompts.take(self.cursor, training.batch_size)
        requests = [
            [Request(prompt.tokens, derive_seed(training.seed, self.step + 1, row, sample)) for sample in range(size)]
            for row, prompt in enumerate(prompts)
        ]
        decode = self.model.tokenizer.decode
        return [
            Group(prompt, replies, [decode(reply.tokens, skip_special_tokens=True) for reply in replies])
            for prompt, replies in zip(prompts, self.rollouts.generate(requests), strict=True)
        ]

    def learn(self, scored: list[Scored]) -> Update:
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

    def sync(self) -> None:
        self.rollouts.update(self.policy, version=self.step)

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
            self.model.save_all_but_weights(folder, self.policy.precision)
