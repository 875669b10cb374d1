"""What an evaluation makes of scored completions, and of those that could not be scored."""

import pytest

from nrl_api.errors import UserError
from nrl_trainer.metrics import definitions
from tests.support.common import spec
from tests.support.trainer.scoring import episode, group, score, scorer

WORKFLOW = {"name": "flow:play"}


def evaluated(groups, rewards, *, rows=None, workflow=None, **held_out):
    listed = [{"name": reward} if isinstance(reward, str) else reward for reward in rewards]
    run = spec(rewards=listed or None, workflow=workflow, data={"eval": [{"path": "org/test"} | held_out]})
    return definitions.evaluation_metrics(groups, rows or len(groups), run.data.eval[0], run)


def test_a_completion_that_could_not_be_scored_does_not_pass():
    right = episode("7", reward=1.0, parts={"math": 1.0})
    results = evaluated([group(right, right, right), group(right)], ["math"], rows=3, samples=4)
    assert results["pass@1"] == pytest.approx(4 / 12)
    assert results["pass@4"] == pytest.approx(2 / 3)
    assert results["reward"] == pytest.approx(4 / 12)
    assert results["rewardErrors"] == 8
    assert results["rewardErrorShare"] == pytest.approx(8 / 12)


def test_errors_never_raise_a_mean_reward_that_is_below_zero():
    scored = group(episode("a", reward=-1.0), episode("b", reward=-3.0))
    assert evaluated([scored], ["length"], samples=4)["reward"] == -2.5


def test_a_right_answer_passes_despite_a_penalty_and_a_wrong_one_fails_despite_a_bonus():
    rewards = [{"name": "format", "weight": 2}, "length", "math"]
    for text, passes in (("It is 7", 1), ("<think>a</think>8", 0)):
        (scored,) = score(scorer(*rewards), group(text, answer="7"))
        assert (scored.rewards[0] >= 1) != passes
        assert evaluated([scored], rewards)["pass@1"] == passes


@pytest.mark.parametrize(
    ("rewards", "settings", "tested"),
    [
        (["mine:style", {"name": "exact", "label": "city"}], {}, "city"),
        (["mine:format_reward", "length", "mine:accuracy"], {}, "mine:accuracy"),
        (["mine:style", {"name": "mine:tests", "weight": 3}], {}, "mine:tests"),
        (["format"], {}, "format"),
        (["format", "mine:style"], {"workflow": WORKFLOW}, "score"),
        (["format", "math"], {"passLabel": "format"}, "format"),
        (["mine:tests"], {"passLabel": "mine:tests.acc"}, "mine:tests.acc"),
    ],
)
def test_which_reward_is_tested(rewards, settings, tested):
    labels = {"city", "format", "length", "math", "score", "mine:tests.acc"}
    labels |= {f"mine:{name}" for name in ("style", "format_reward", "accuracy", "tests")}
    for value in (0, 1):
        parts = dict.fromkeys(labels, 1 - value) | {tested: value}
        assert evaluated([group(episode("a", reward=9.0, parts=parts))], rewards, **settings)["pass@1"] == value


def test_a_workflow_that_alone_gives_the_reward_is_tested_on_it():
    scored = group(episode("a", reward=0.5), episode("b", reward=0.25))
    assert evaluated([scored], [], workflow=WORKFLOW, samples=2, passReward=0.5)["pass@1"] == 0.5


def test_a_label_that_no_reward_has_is_refused_before_training():
    with pytest.raises(UserError, match=r"passLabel of test is none of its rewards; did you mean math\?"):
        scorer("math", data={"eval": [{"path": "org/test", "passLabel": "maths"}]})
