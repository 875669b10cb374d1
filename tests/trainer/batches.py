"""Made-up steps."""

import random

from nrl_trainer.algorithms import grpo
from nrl_trainer.samples import Reply, Sample

TEMPERATURE = 0.7


def groups(seed=0, vocabulary=40):
    """Of uneven lengths, with special tokens in any place, and one group whose rewards are equal."""
    chance = random.Random(seed)

    def tokens():
        return [chance.randrange(vocabulary) for _ in range(chance.randint(1, 12))]

    rewards = ([0.0, 1.0, 0.25], [0.1, 0.1, 0.1], [3.0, -1.0, 0.0])
    return [(tokens(), [tokens() for _ in scores], scores) for scores in rewards]


def samples(batch, sampled=0.0):
    """`sampled` is the engine's log-prob of every token."""
    return [
        Sample(prompt, Reply(reply, [sampled] * len(reply), False, 0), advantage)
        for prompt, replies, rewards in batch
        for reply, advantage in zip(replies, grpo.advantages(rewards), strict=True)
    ]
