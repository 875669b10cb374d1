"""Runs an algorithm's parts on made-up numbers, so that a fault in a user's own shows before any GPU is taken."""

import torch

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer.algorithms import training_batch
from nrl_trainer.algorithms.objectives import (
    DpoObjective,
    Objective,
    PolicyGradientObjective,
    SftObjective,
    TrainingSample,
)
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.samples import Completion, Sample


def check_algorithm(algorithm: Algorithm, parts: AlgorithmFns) -> None:
    samples = [
        Sample([0], Completion([0] * (2 + at % 3), [-1.0] * (2 + at % 3))) for at in range(max(2, algorithm.group_size))
    ]
    objective: Objective
    if algorithm.name == "dpo":
        taught = [TrainingSample(sample, 1, ref_logprobs=sample.completion.logprobs) for sample in samples[:2]]
        objective = DpoObjective(algorithm, parts.loss)
    elif algorithm.name == "sft":
        taught = training_batch.with_loss_weights(
            [(TrainingSample(sample),) for sample in samples], parts.aggregation, 4
        )
        objective = SftObjective(parts.loss)
    else:
        episodes = [Episode((each,), "a", reward=at % 2) for at, each in enumerate(samples[: algorithm.group_size])]
        groups = [Group(Prompt("a made-up row", "a", [0], {}), episodes)] * 2
        parts.sampling(rewards=groups[0].rewards, completions=[each.text for each in episodes])
        course = training_batch.build_training_batch(
            groups, algorithm, parts, LengthLimit(100), lambda asked, _: [each.completion.logprobs for each in asked]
        )
        taught = training_batch.with_loss_weights(course.policy, parts.aggregation, 4)
        objective = PolicyGradientObjective(algorithm, parts.loss, parts.kl, None)
    count = sum(lesson.sample.completion.num_loss_tokens for lesson in taught)
    objective(torch.full((count, 2), -1.0, requires_grad=True), taught)[0].backward()
