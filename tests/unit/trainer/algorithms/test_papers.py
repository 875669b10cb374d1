"""Each loss and advantage against a value that is worked out here from its paper's formula."""

import math
from collections.abc import Sequence

import pytest
import torch
from pytest import approx  # noqa: PT013

from nrl_api.spec.algorithm import Algorithm, OverlongPenalty
from nrl_api.spec.training import Training
from nrl_trainer.algorithms import advantages, aggregation, filters, losses, lr_schedule, training_batch
from nrl_trainer.algorithms.objectives import PolicyGradientObjective
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.metrics import definitions
from nrl_trainer.samples import Completion, Sample
from tests.support.common import spec

REWARDS = [[1.0, 0.0, 0.0, 0.0], [2.0, 4.0]]


def flat(nested):
    return [leaf for child in nested for leaf in flat(child)] if isinstance(nested, Sequence) else [nested]


def losses_and_gradient(loss, ratios, token_advantages, **more):
    """The losses, and their derivatives by the log-probs. The old policy gave each token 0.1."""
    logprobs = (0.1 * torch.tensor(ratios)).log().requires_grad_()
    token_losses = loss(logprobs, torch.full_like(logprobs, math.log(0.1)), torch.tensor(token_advantages), **more)
    token_losses.sum().backward()
    return token_losses.tolist(), logprobs.grad.tolist()


def test_grpos_advantage():
    """Means 0.25 and 3; deviations 0.5 and √2."""
    expected = [1.5, -0.5, -0.5, -0.5, -0.7071, 0.7071]
    assert flat(advantages.group_normalized(REWARDS)) == approx(expected, abs=4e-4)


def test_dr_grpos_advantage():
    assert advantages.group_centered(REWARDS) == [[0.75, -0.25, -0.25, -0.25], [-1, 1]]


def test_rloos_advantage():
    assert flat(advantages.leave_one_out(REWARDS)) == approx([1 - 0, -1 / 3, -1 / 3, -1 / 3, 2 - 4, 4 - 2])


def test_reinforce_plus_pluss_advantage():
    """The returns are 1, 2 and 6: a mean of 3, and a deviation of √(14/3)."""
    actual = advantages.batch_normalized([[[0.0, 2.0]], [[6.0]]], discount=0.5)
    assert flat(actual) == approx([centered / math.sqrt(14 / 3) for centered in (-2, -1, 3)])


def test_gae():
    """δ = 0.9·0.2 − 0.5, 0.9·0.4 − 0.2, 1 − 0.4 = −0.32, 0.16, 0.6. With γλ = 0.45 they sum to these."""
    rewards = [0.0, 0.0, 1.0]
    values = [0.5, 0.2, 0.4]
    unwhitened = torch.tensor([-0.1265, 0.43, 0.6])
    assert advantages.returns(rewards, values, 0.9, 0.5) == approx([0.3735, 0.63, 1.0])
    whitened = (unwhitened - unwhitened.mean()) / unwhitened.std(correction=0)
    assert flat(advantages.gae([[rewards]], [[values]], 0.9, 0.5)) == approx(whitened.tolist(), abs=1e-6)


def test_ppos_loss_with_dapos_bounds():
    token_losses, gradient = losses_and_gradient(
        losses.clipped, [1.5, 1.5, 0.5, 0.5, 1.25], [2.0, -2, 2, -2, 1], clip_low=0.2, clip_high=0.28
    )
    assert token_losses == approx([-1.28 * 2, 1.5 * 2, -0.5 * 2, 0.8 * 2, -1.25], rel=1e-5)
    assert gradient == approx([0, 3, -1, 0, -1.25], rel=1e-5)


def test_gspos_loss():
    """The geometric means are √(4 · 0.3025) = 1.1, and √(2 · 2) = 2, which is clipped."""
    bounds = {"lengths": [2, 2], "clip_low": 0.2, "clip_high": 0.2}
    token_losses, gradient = losses_and_gradient(losses.sequence_clipped, [4, 0.3025, 2, 2], [3.0, 3, 1, 1], **bounds)
    assert token_losses == approx([-3.3, -3.3, -1.2, -1.2], rel=1e-5)
    assert gradient == approx([-3.3, -3.3, 0, 0], rel=1e-5)


def test_cispos_loss():
    token_losses, gradient = losses_and_gradient(losses.cispo, [8, 0.5], [1.0, -2], clip_low=1, clip_high=4)
    assert token_losses == approx([-5 * math.log(0.8), math.log(0.05)], rel=1e-5)
    assert gradient == approx([-5, 1], rel=1e-5)


def test_reinforces_and_sfts_losses():
    assert losses.reinforce(torch.tensor([-2.0, -1]), torch.tensor([3.0, -1])).tolist() == [6, -1]
    assert losses.likelihood(torch.tensor([0.25]).log()).item() == approx(math.log(4))


@pytest.mark.parametrize(
    ("smoothing", "expected"), [(0, math.log(4 / 3)), (0.1, 0.9 * math.log(4 / 3) + 0.1 * math.log(4))]
)
def test_dpos_loss(smoothing, expected):
    """β times the margin is log 3, whose sigmoid is 3/4."""
    loss = losses.sigmoid(torch.tensor([math.log(3)]), torch.tensor([-math.log(3)]), 0.5, smoothing)
    assert loss.item() == approx(expected)


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    token_losses = losses.clipped_value(torch.tensor([1.0, -1]), torch.zeros(2), torch.tensor([1.0, 1]), clip=0.2)
    assert token_losses.tolist() == approx([0.8**2 / 2, 2**2 / 2])


def test_the_kl_estimates():
    logprobs = torch.tensor([0.5]).log()
    ref_logprobs = torch.tensor([0.25]).log()
    estimates = [estimator(logprobs, ref_logprobs).item() for estimator in (losses.k1, losses.k2, losses.k3)]
    assert estimates == approx([math.log(2), math.log(2) ** 2 / 2, 0.5 - 1 + math.log(2)], rel=1e-5)


def test_a_wild_ratio_leaves_the_gradient_finite():
    logprobs = torch.zeros(1, requires_grad=True)
    losses.clipped(logprobs, torch.tensor([-200.0]), torch.ones(1), 0.2, 0.2).backward()
    assert logprobs.grad.item() == 0


def test_the_aggregations():
    assert aggregation.token_mean([1, 3]) == [1 / 4, 1 / 4]
    assert aggregation.sequence_mean([1, 3]) == [1 / 2, 1 / 6]
    assert aggregation.sequence_sum([1, 3]) == [1 / 2, 1 / 2]
    assert aggregation.constant([1, 3], max_length=10) == [1 / 20, 1 / 20]


def test_dapos_overlong_penalty():
    """With the paper's own limit of 20,480 tokens and margin of 4,096."""
    rule = OverlongPenalty.model_validate({"share": 0.2})
    assert [filters.overlong_penalty(length, 20480, rule) for length in (9, 16384, 17408, 20480)] == approx(
        [0, 0, 0.25, 1]
    )


def test_pass_at_k():
    """Of the 10 pairs among 5 completions, 3 hold neither of the 2 that pass."""
    assert [definitions.pass_at(k, 5, 2) for k in (1, 2, 4)] == approx([0.4, 0.7, 1])
    assert definitions.pass_at(5, 5, 0) == 0


@pytest.mark.parametrize(
    ("decay", "rest"), [("none", [1] * 4), ("linear", [1, 0.8, 0.6, 0.4]), ("cosine", [1, 0.88284, 0.6, 0.31716])]
)
def test_the_schedules(decay, rest):
    rule = {"decay": decay, "warmUpSteps": 2, "finalShare": 0.0 if decay == "none" else 0.2}
    training = Training.model_validate({"learningRate": 1.0, "schedule": rule})
    assert [lr_schedule.learning_rate(training, step, 6) for step in range(1, 7)] == approx([0.5, 1, *rest], abs=1e-5)


def loss_of(algorithm, truncated=False):
    """One group: a completion of one token with reward 1, and one of three with 0, in a limit of four.

    The policy gives each token the log-prob −1 and the entropy 2, the reference −1.5, and the critic the value 0.
    """
    algorithm = Algorithm.model_validate(algorithm)
    episodes = [
        Episode((Sample([0], Completion([1], [-1.0])),), "", reward=1.0),
        Episode((Sample([0], Completion([1] * 3, [-1.0] * 3, truncated)),), "", reward=0.0),
    ]
    group = Group(Prompt("", "", [0], {}), episodes)
    fns = AlgorithmFns.load(algorithm)

    def compute_logprobs(samples, role):
        output = {"policy": -1.0, "reference": -1.5, "critic": 0.0}[role]
        return [[output] * len(sample.completion.tokens) for sample in samples]

    batch = training_batch.build_training_batch([group], algorithm, fns, LengthLimit(4), compute_logprobs)
    samples = training_batch.with_loss_weights(batch.policy, fns.aggregation, 4)
    num_tokens = sum(sample.num_loss_tokens for sample in samples)
    outputs = torch.tensor([[-1.0, 2.0]] * num_tokens, requires_grad=True)
    loss, _ = PolicyGradientObjective(algorithm, fns.loss, fns.kl, None)(outputs, samples)
    loss.backward()
    return loss.item(), outputs.grad[:, 0].tolist()


ADVANTAGE = math.sqrt(0.5)  # The advantage of either completion, in deviations.
K3 = math.exp(-0.5) - 1 + 0.5


@pytest.mark.parametrize(
    ("algorithm", "loss", "gradient"),
    [
        ({"name": "grpo"}, (-ADVANTAGE + 3 * ADVANTAGE) / 4, [-ADVANTAGE / 4] + [ADVANTAGE / 4] * 3),
        ({"name": "gspo"}, 0, [-ADVANTAGE / 2] + [ADVANTAGE / 6] * 3),
        ({"name": "dr-grpo"}, (-0.5 + 1.5) / 8, [-0.5 / 8] + [0.5 / 8] * 3),
        ({"name": "cispo"}, (ADVANTAGE - 3 * ADVANTAGE) / 4, [-ADVANTAGE / 4] + [ADVANTAGE / 4] * 3),
        ({"name": "rloo"}, (1 - 3) / 2, [-0.5] + [0.5] * 3),
        # Each token pays 0.2 × 0.5, which leaves the rewards 0.9 and −0.3.
        ({"name": "rloo", "kl": {"coefficient": 0.2}}, (1.2 - 3.6) / 2, [-0.6] + [0.6] * 3),
        # The longer completion is half way into the margin, so the rewards are 1 and −0.5.
        (
            {"name": "dapo", "advantage": "group-centered", "overlongPenalty": {"share": 0.5}},
            (-0.75 + 2.25) / 4,
            [-0.75 / 4] + [0.75 / 4] * 3,
        ),
        # The returns 1, 0, 0, 0 have the mean 1/4 and the deviation √3/4.
        *(
            ({"name": name, "kl": {"coefficient": 0.0}}, 0, [-math.sqrt(3) / 4] + [1 / math.sqrt(3) / 4] * 3)
            for name in ("reinforce++", "ppo")
        ),
        (
            {"kl": {"coefficient": 0.1}, "entropyBonus": 0.01},
            ADVANTAGE / 2 + 0.1 * K3 - 0.02,
            [
                (advantage + 0.1 * (1 - math.exp(-0.5))) / 4
                for advantage in (-ADVANTAGE, ADVANTAGE, ADVANTAGE, ADVANTAGE)
            ],
        ),
    ],
    ids=lambda value: value.get("name", "grpo") if isinstance(value, dict) else "",
)
def test_each_preset_as_a_whole(algorithm, loss, gradient):
    actual_loss, actual_gradient = loss_of(algorithm)
    assert actual_loss == approx(loss, abs=2e-4)
    assert actual_gradient == approx(gradient, abs=2e-4)


def test_a_masked_completion_still_sets_the_others_advantage():
    loss, gradient = loss_of({"maskCutOff": True}, truncated=True)
    assert loss == approx(-ADVANTAGE, abs=2e-4)
    assert gradient == approx([-ADVANTAGE], abs=2e-4)


@pytest.mark.parametrize(("name", "share"), [("grpo", 2 / 3), ("reinforce++", 0)])
def test_equal_rewards_count_among_the_completions_that_the_advantage_compares(name, share):
    algorithm = Algorithm.model_validate({"name": name, "groupSize": 2, "kl": {"coefficient": 0.0}})
    sample = Sample([0], Completion([1], [-1.0]))
    groups = [
        Group(Prompt("", "", [0], {}), [Episode((sample,), "", reward=reward) for reward in rewards])
        for rewards in ([0.0, 0.0], [1.0, 1.0], [0.0, 1.0])
    ]
    batch = training_batch.build_training_batch(
        groups, algorithm, AlgorithmFns.load(algorithm), LengthLimit(4), compute_logprobs=None
    )
    assert batch.metrics["equalRewardShare"] == approx(share)


def test_a_presets_mini_batches_shrink_to_a_small_step():
    small = spec(algorithm={"name": "gspo", "groupSize": 2}, training={"batchSize": 1})
    assert small.algorithm.updates.mini_batches == 2
    assert type(small).model_validate(small.document()) == small
