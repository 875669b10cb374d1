"""The parts that other frameworks' recipes need, against numbers worked out by hand."""

import random

import pytest
import torch

from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.training import Training
from nrl_trainer.algorithms import advantages, losses, lr_schedule, mini_batches
from nrl_trainer.algorithms.objectives import PolicyGradientObjective, TrainingSample
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.samples import Completion, Sample


def test_dual_clipping_bounds_only_a_negative_advantages_ratio():
    logprobs = torch.tensor([5.0, 2.0, 5.0]).log().requires_grad_()
    token_losses = losses.clipped(logprobs, torch.zeros(3), torch.tensor([-1.0, -1, 1]), 0.2, 0.2, clip_dual=3)
    token_losses.sum().backward()
    assert token_losses.tolist() == pytest.approx([3, 2, -1.2])
    assert logprobs.grad.tolist() == pytest.approx([0, 2, 0])


def test_leave_one_out_is_divided_by_the_others_deviation_unless_they_agree():
    (mixed, equal) = advantages.leave_one_out_normalized([[1, 0, 0], [0.1, 0.1, 0.1]])
    assert mixed == pytest.approx([1, -(0.5**0.5), -(0.5**0.5)], rel=1e-5)
    assert equal == [0, 0, 0]


@pytest.mark.parametrize(
    ("start_share", "shares"), [(None, [0.5, 1, 1]), (0, [0, 0.5, 1]), (0.2, [0.2, 0.6, 1])], ids=str
)
def test_the_warm_up_begins_at_its_share(start_share, shares):
    training = Training.model_validate({"learningRate": 1, "schedule": {"warmUpSteps": 2, "startShare": start_share}})
    assert [lr_schedule.learning_rate(training, step, 9) for step in (1, 2, 3)] == pytest.approx(shares)


def test_mini_batches_by_size_have_whole_groups_and_every_episode_once():
    group_indices = [0, 0, 1, 3, 3, 3, 4, 4, 5]
    by_mini_batch = mini_batches.of_whole_groups(group_indices, 2, random.Random(0))
    assert sorted(index for indices in by_mini_batch for index in indices) == list(range(9))
    assert [len({group_indices[index] for index in indices}) for indices in by_mini_batch] == [2, 2, 1]
    assert mini_batches.of_whole_groups([], 2, random.Random(0)) == [[]]


@pytest.mark.parametrize(
    ("kl", "loss", "gradient"),
    [({}, 2 + 4.5, [2, 3]), ({"limit": 3}, 2 + 3, [2, 0]), ({"ratioWeighted": True}, 2 + 4.5, [2 + 2, 3 + 4.5])],
    ids=str,
)
def test_the_kl_term_can_be_limited_and_weighted_by_the_ratio(kl, loss, gradient):
    algorithm = Algorithm.model_validate({"kl": {"coefficient": 1, "estimator": "k2"} | kl})
    fns = AlgorithmFns.load(algorithm)
    sample = TrainingSample(Sample([0], Completion([1, 2], [-1.0, -1.0])), 1, [0.0, 0.0], ref_logprobs=[-3.0, -4.0])
    outputs = torch.full((2, 2), -1.0, requires_grad=True)
    value, _ = PolicyGradientObjective(algorithm, fns.loss, fns.kl, None)(outputs, [sample])
    value.backward()
    assert value.item() == pytest.approx(loss)
    assert outputs.grad[:, 0].tolist() == pytest.approx(gradient)
