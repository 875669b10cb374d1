"""Made-up batches of a training step."""

import random

from nrl_trainer.algorithms.advantages import group_normalized
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.samples import Completion, Sample

TEMPERATURE = 0.7


def groups(seed=0, vocabulary=40):
    """Three (prompt, completions, rewards) of uneven lengths, with special tokens anywhere. One has equal rewards."""
    rng = random.Random(seed)

    def tokens():
        return [rng.randrange(vocabulary) for _ in range(rng.randint(1, 12))]

    rewards = ([0.0, 1.0, 0.25], [0.1, 0.1, 0.1], [3.0, -1.0, 0.0])
    return [(tokens(), [tokens() for _ in scores], scores) for scores in rewards]


def samples(batch, sampled=0.0):
    """GRPO's training samples, but for those of no advantage. `sampled` is the engine's log-prob of every token."""
    count = sum(len(completion) for _, completions, _ in batch for completion in completions)
    return [
        training_sample(
            prompt, Completion(completion, [sampled] * len(completion), temperature=TEMPERATURE), advantage, 1 / count
        )
        for prompt, completions, rewards in batch
        for completion, advantage in zip(completions, *group_normalized([rewards]), strict=True)
        if advantage
    ]


def training_sample(prompt, completion, advantage, weight=0.01):
    return TrainingSample(Sample(prompt, completion), weight, [advantage] * completion.num_loss_tokens)
