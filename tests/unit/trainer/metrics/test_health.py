"""A run that learns nothing, or that collapses, says so and names the likely cause."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

from nrl_api.protocol.events import WarningRaised
from nrl_trainer.metrics.health import HealthChecker
from nrl_trainer.metrics.reporter import Reporter
from tests.support.common import spec
from tests.support.monitors.attempts import job_config

SFT = {"algorithm": {"name": "sft"}, "rewards": None}
LEARNING = {"gradNorm": 0.5, "learningRate": 1e-5, "equalRewardShare": 0.4, "cutOffShare": 0.1, "entropy": 1.0}
NO_GRADIENT = LEARNING | {"gradNorm": 0, "reward": 0.0}
RISE = [0.1, 0.15, 0.1, 0.2, 0.3, 0.35, 0.5, 0.55, 0.7, 0.75, 0.8, 0.78, 0.82, 0.8, 0.79]


def after_each_step(check, rows, total_steps=10**4, **changes):
    health = HealthChecker(spec(**changes), total_steps)
    rows = [{"step": step} | row for step, row in enumerate(rows, 1)]
    return [check(health, rows[:count]) for count in range(1, len(rows) + 1)]


missing_signals = partial(after_each_step, HealthChecker.missing_signal)
collapses = partial(after_each_step, HealthChecker.collapse)


def rewards(values, **more):
    return [LEARNING | {"reward": value} | more for value in values]


def losses(values):
    return [{"loss": value, "gradNorm": 1.0, "learningRate": 0.5} for value in values]


@pytest.mark.parametrize(
    ("row", "algorithm", "cause"),
    [
        (NO_GRADIENT | {"equalRewardShare": 1}, {}, "all earn the same, 0 on average"),
        (NO_GRADIENT | {"equalRewardShare": 1, "gradNorm": 0.01}, {"kl": {"coefficient": 0.1}}, "all earn the same"),
        (NO_GRADIENT | {"equalRewardShare": 1, "cutOffShare": 1}, {}, "truncated, and all earn the same; raise"),
        (NO_GRADIENT | {"cutOffShare": 1}, {"maskCutOff": True}, "truncated, and algorithm.maskCutOff leaves them"),
        ({"learningRate": 1e-5, "skippedUpdates": 1}, {}, "no gradient was finite"),
        (NO_GRADIENT, {"loss": "mine:loss"}, "the gradient was 0"),
    ],
)
def test_five_steps_without_a_signal_raise_the_condition_until_one_has_a_signal(row, algorithm, cause):
    *before, raised, after = missing_signals([*rewards([0.5]), *[row] * 5, *rewards([0.5])], algorithm=algorithm)
    assert before == [None] * 5
    assert raised.startswith("Nothing was learned in steps 2 to 6: ")
    assert cause in raised
    assert after is None


def test_a_run_of_fewer_steps_is_judged_at_its_end():
    *before, last = missing_signals([NO_GRADIENT] * 4, total_steps=4)
    assert before == [None] * 3
    assert "steps 1 to 4" in last


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(LEARNING | {"reward": 0.5, "cutOffShare": 1}, id="truncated, with rewards that differ"),
        pytest.param(NO_GRADIENT | {"learningRate": 0}, id="a critic's warm-up"),
        pytest.param({"reward": 0.0, "rewardStd": 0}, id="the mode generate"),
        pytest.param(LEARNING | {"reward": 0.0, "equalRewardShare": 1, "expertLoss": 1.0}, id="an expert's rows"),
    ],
)
def test_no_signal_is_missed_where_none_is_meant_or_another_is_there(row):
    assert missing_signals([row] * 8) == [None] * 8


@pytest.mark.parametrize(
    ("symptom", "cause"),
    [
        ({}, "the learning rate of 1e-05"),
        ({"entropy": 0.02}, "The entropy fell from 1 to 0.02"),
        ({"cutOffShare": 0.9}, "90% of the completions are now truncated"),
        ({"logprobGap": 0.6}, "log-probs are far from the trainer's"),
    ],
)
def test_a_reward_that_falls_back_raises_the_condition_until_it_recovers(symptom, cause):
    warnings = collapses([*rewards(RISE), *rewards([0.1] * 3, **symptom), *rewards([0.8] * 3)])
    assert warnings[:17] == [None] * 17
    assert warnings[17].startswith("The reward was 0.8 in steps 10 to 14, and is 0.1 in steps 14 to 18. ")
    assert cause in warnings[17]
    assert warnings[-1] is None


def test_a_loss_that_diverges_is_a_collapse():
    warnings = collapses(losses([3.8, 3.0, 2.3, 1.9, 2.2, 2.6, 8.0, 15.7, 3.9, 9.0, 6.0]), **SFT)
    assert warnings[:9] == [None] * 9
    assert warnings[9].startswith("The loss was 2.3 in steps 1 to 5, and is 8 in steps 6 to 10. ")


def test_a_loss_that_triples_near_zero_is_no_collapse():
    assert not any(collapses(losses([2.0] * 5 + [0.001] * 5 + [0.003] * 5), **SFT))


def test_the_steps_after_a_warm_up_are_not_held_against_it():
    changes = {"algorithm": {"name": "dpo"}, "rewards": None, "warmUp": {"steps": 6}, "data": {"warmUp": {"path": "a"}}}
    assert not any(collapses(losses([0.1] * 6 + [0.69] * 6), **changes))


@pytest.mark.integration
@pytest.mark.parametrize("prompts", [4, 32, 256])
@pytest.mark.parametrize("chance", [0.02, 0.3, 0.9])
def test_the_noise_of_a_steady_reward_is_rarely_a_collapse(prompts, chance):
    """The worst case, in which all of a prompt's completions fare alike."""
    generator = random.Random(f"{prompts} {chance}")
    values = [sum(generator.random() < chance for _ in range(prompts)) / prompts for _ in range(1000)]
    assert sum(map(bool, collapses(rewards(values)))) <= 1


@pytest.mark.integration
@pytest.mark.parametrize(("spread", "false_alarms"), [(0.05, 0), (0.15, 0), (0.3, 10)])
def test_the_noise_of_a_steady_loss_is_rarely_a_collapse(spread, false_alarms):
    """A spread of 0.3 is that of a loss which has diverged, so the two cannot always be told apart."""
    generator = random.Random(spread)
    values = [generator.lognormvariate(0, spread) for _ in range(1000)]
    assert sum(map(bool, collapses(losses(values), **SFT))) <= false_alarms


def test_a_resumed_run_raises_the_conditions_of_its_earlier_steps(tmp_path):
    events = []
    rows = [*rewards(RISE), *[NO_GRADIENT] * 5]
    reporter = Reporter(job_config(tmp_path, None), SimpleNamespace(send=events.append), steps=30)
    reporter.begin(len(rows), [{"step": step} | row for step, row in enumerate(rows, 1)], [], 0)
    raised = {event.concern for event in events if isinstance(event, WarningRaised) and event.message}
    assert raised == {"LearningSignalMissing", "Collapsed"}
