"""Runs an algorithm's functions on made-up numbers, so that a fault in a user's own shows before any GPU is taken."""

from collections.abc import Sequence

import torch

from nrl_api.spec.algorithm import Algorithm
from nrl_trainer.algorithms.objectives import (
    DpoObjective,
    Objective,
    PolicyGradientObjective,
    RewardModelObjective,
    SftObjective,
    TrainingSample,
    scored_at_end,
)
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.algorithms.training_batch import ModelRole, build_training_batch, with_loss_weights
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.samples import Completion, Sample

_MAX_COMPLETION_TOKENS = 4


def check_algorithm(algorithm: Algorithm, fns: AlgorithmFns) -> None:
    """Goes once from rewards to a gradient. Raises whatever one of the functions would raise in the run."""
    samples = [_made_up_sample(length=2 + index % 3) for index in range(max(2, algorithm.group_size))]
    objective: Objective
    if algorithm.name == "dpo":
        micro_batch = [
            TrainingSample(sample, loss_weight=1, ref_logprobs=sample.completion.logprobs) for sample in samples[:2]
        ]
        objective = DpoObjective(algorithm, fns.loss)
    elif algorithm.trains_reward_model:
        micro_batch = [TrainingSample(scored_at_end(sample), loss_weight=1) for sample in samples[:2]]
        objective = RewardModelObjective(algorithm, fns.loss)
    elif algorithm.name == "sft":
        demonstrations = [(TrainingSample(sample),) for sample in samples]
        micro_batch = with_loss_weights(demonstrations, fns.aggregation, _MAX_COMPLETION_TOKENS)
        objective = SftObjective(fns.loss)
    else:
        micro_batch = _rl_micro_batch(algorithm, fns, samples[: algorithm.group_size])
        objective = PolicyGradientObjective(algorithm, fns.loss, fns.kl, None)
    num_loss_tokens = sum(training_sample.num_loss_tokens for training_sample in micro_batch)
    outputs = torch.full((num_loss_tokens, 2), -1.0, requires_grad=True)
    loss, _ = objective(outputs, micro_batch)
    loss.backward()


def _made_up_sample(length: int) -> Sample:
    return Sample([0], Completion([0] * length, [-1.0] * length))


def _rl_micro_batch(algorithm: Algorithm, fns: AlgorithmFns, samples: Sequence[Sample]) -> list[TrainingSample]:
    episodes = [Episode((sample,), "a", reward=index % 2) for index, sample in enumerate(samples)]
    group = Group(Prompt("a made-up row", "a", [0], {}), episodes)
    fns.sampling(rewards=group.rewards, completions=[episode.text for episode in episodes])
    batch = build_training_batch([group, group], algorithm, fns, LengthLimit(100), _rollout_logprobs)
    return with_loss_weights(batch.policy, fns.aggregation, _MAX_COMPLETION_TOKENS)


def _rollout_logprobs(samples: Sequence[Sample], _role: ModelRole) -> list[Sequence[float]]:
    """Stands in for the forward pass of any model."""
    return [sample.completion.logprobs for sample in samples]
