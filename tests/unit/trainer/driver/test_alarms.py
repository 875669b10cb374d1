"""What would otherwise bias the training in silence."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.protocol.events import WarningRaised
from nrl_trainer.algorithms import advantages
from nrl_trainer.experience import Episode
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.sampler import RolloutProgress, RolloutRequest
from nrl_trainer.samples import Completion, Sample
from tests.support.common import spec
from tests.support.monitors.attempts import job_config
from tests.support.trainer.scoring import group, scorer


@given(st.floats(-1e6, 1e6), st.integers(2, 64))
def test_equal_rewards_give_no_advantage_at_all(reward, size):
    for compare in (advantages.group_centered, advantages.group_normalized, advantages.leave_one_out):
        assert compare([[reward] * size]) == [[0] * size]
    assert advantages.batch_normalized([[[0, reward]] * size], discount=1) == [[[0, 0]] * size]


def test_a_wide_gap_between_engine_and_trainer_raises_a_condition_until_it_closes(tmp_path):
    events = []
    report = Reporter(job_config(tmp_path, None), SimpleNamespace(send=events.append), steps=3)
    for step, gap in enumerate((0.01, 0.5, 0.01), 1):
        report.step([{"step": step, "logprobGap": gap}], step)
    before, raised, after = (
        e.message for e in events if isinstance(e, WarningRaised) and e.concern == "LogprobGapHigh"
    )
    assert before == ""
    assert "by 0.50" in raised
    assert after == ""


def test_many_reward_errors_raise_a_condition_and_an_evaluations_last_until_the_next(tmp_path):
    events = []
    report = Reporter(job_config(tmp_path, None), SimpleNamespace(send=events.append), steps=9)

    def condition():
        return [e.message for e in events if isinstance(e, WarningRaised) and e.concern == "RewardErrorsHigh"][-1]

    report.step([{"step": 1, "rewardErrorShare": 0.3}], 1)
    assert "rewardErrorShare is 30%" in condition()
    report.step([{"step": 2, "rewardErrorShare": 0.1}], 2)
    assert condition() == ""
    report.evaluation(2, [{"step": 2, "eval/test/rewardErrorShare": 0.28}])
    report.step([{"step": 3, "rewardErrorShare": 0}], 3)
    assert "eval/test/rewardErrorShare is 28%" in condition()
    report.evaluation(3, [{"step": 3, "eval/test/rewardErrorShare": 0}])
    assert condition() == ""


def test_a_completion_from_older_weights_than_allowed_is_never_used():
    """The engines are a stand-in, which has missed the sync after step 4."""
    old = group(Episode((Sample([0], Completion([1], [0.0], weight_version=3)),), "a"))
    rollouts = RolloutManager(spec().rollout, Mock(), Mock(poll=lambda _: RolloutProgress([old])), scorer("length"))
    request = RolloutRequest([old.prompt], 1, seed=())
    assert rollouts.poll(request, version=3).groups == [old]
    with pytest.raises(RuntimeError, match="after step 4 with the weights of step 3"):
        rollouts.poll(request, version=4)
