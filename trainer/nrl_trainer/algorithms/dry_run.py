"""Runs an algorithm's parts on made-up numbers, so that a fault in a user's own shows before any GPU is taken."""

import torch

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer.algorithms import training_batch
from nrl_trainer.algorithms.objectives import Imitation, Lesson, Objective, Preference, Reinforcement
from nrl_trainer.algorithms.registry import Parts
from nrl_trainer.experience import Episode, Group, Limit, Prompt
from nrl_trainer.samples import Reply, Sample


def try_out(algorithm: Algorithm, parts: Parts) -> None:
    samples = [
        Sample([0], Reply([0] * (2 + at % 3), [-1.0] * (2 + at % 3))) for at in range(max(2, algorithm.group_size))
    ]
    objective: Objective
    if algorithm.name == "dpo":
        taught = [Lesson(sample, 1, reference=sample.reply.logprobs) for sample in samples[:2]]
        objective = Preference(algorithm, parts.loss)
    elif algorithm.name == "sft":
        taught = training_batch.weighed([(Lesson(sample),) for sample in samples], parts.aggregation, 4)
        objective = Imitation(parts.loss)
    else:
        episodes = [Episode((each,), "a", reward=at % 2) for at, each in enumerate(samples[: algorithm.group_size])]
        groups = [Group(Prompt("a made-up row", "a", [0], {}), episodes)] * 2
        parts.sampling(rewards=groups[0].rewards, completions=[each.text for each in episodes])
        course = training_batch.course(
            groups, algorithm, parts, Limit(100), lambda asked, _: [each.reply.logprobs for each in asked]
        )
        taught = training_batch.weighed(course.policy, parts.aggregation, 4)
        objective = Reinforcement(algorithm, parts.loss, parts.kl, None)
    count = sum(lesson.sample.reply.own_count for lesson in taught)
    objective(torch.full((count, 2), -1.0, requires_grad=True), taught)[0].backward()
