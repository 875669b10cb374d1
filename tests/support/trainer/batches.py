"""Made-up steps."""

import random

from nrl_trainer.algorithms.advantages import group_normalized
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.samples import Completion, Sample

TEMPERATURE = 0.7


def groups(seed=0, vocabulary=40):
    """Of uneven lengths, with special tokens in any place, and one group whose rewards are equal."""
    chance = random.Random(seed)

    def tokens():
        return [chance.randrange(vocabulary) for _ in range(chance.randint(1, 12))]

    rewards = ([0.0, 1.0, 0.25], [0.1, 0.1, 0.1], [3.0, -1.0, 0.0])
    return [(tokens(), [tokens() for _ in scores], scores) for scores in rewards]


def samples(batch, sampled=0.0):
    """GRPO's lessons, without those that teach nothing. `sampled` is the engine's log-prob of every token."""
    count = sum(len(reply) for _, replies, _ in batch for reply in replies)
    return [
        lesson(prompt, Completion(reply, [sampled] * len(reply), temperature=TEMPERATURE), advantage, 1 / count)
        for prompt, replies, rewards in batch
        for reply, advantage in zip(replies, *group_normalized([rewards]), strict=True)
        if advantage
    ]


def lesson(prompt, reply, advantage, weight=0.01):
    return TrainingSample(Sample(prompt, reply), weight, [advantage] * reply.num_loss_tokens)
