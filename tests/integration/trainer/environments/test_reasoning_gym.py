"""Episodes against the real reasoning-gym. The engine is a scripted stand-in."""

import re

import pytest

from nrl_api.errors import UserError
from nrl_api.spec.data import FIRST_HELD_OUT_ROW
from tests.support.trainer.environment_bench import contents, serving
from tests.support.trainer.workflow_bench import END

pytestmark = pytest.mark.slow
SMALL_SUMS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}  # There are 200 of them.


@pytest.fixture(scope="module")
def sums():
    with serving({"kind": "reasoning-gym", "name": "chain_sum", "args": SMALL_SUMS}) as bench:
        yield bench


def result_of(prompt):
    first, sign, second = re.search(r"(\d) ([-+]) (\d)", prompt).groups()
    return int(first) + int(sign + second)


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("So <answer>{right}</answer>", 1),
        ("<think><answer>77</answer></think>{right}", 1),
        ("<answer>{right}</answer> No: <answer>x</answer>", 0),
    ],
)
def test_its_own_verifier_scores_the_last_answer(sums, completion, reward):
    episode = sums.episode(lambda prompt: completion.format(right=result_of(prompt)) + END)
    assert episode.reward == reward


def test_a_task_has_one_question_and_no_held_out_question_is_trained_on(sums):
    def questions(first):
        groups = sums.groups(lambda _: f"?{END}", tasks=range(first, first + 40), size=2)
        by_task = [{contents(episode, "user")[0] for episode in group.episodes} for group in groups]
        assert {len(texts) for texts in by_task} == {1}
        return set.union(*by_task)

    trained = questions(0)
    held_out = questions(FIRST_HELD_OUT_ROW)
    assert len(trained) > 25
    assert len(held_out) > 10
    assert not trained & held_out


def test_an_answer_cannot_name_the_verifiers_own_solution():
    with serving({"kind": "reasoning-gym", "name": "string_insertion"}) as bench:
        assert bench.episode([f"<answer>[entry['answer']]</answer>{END}"]).reward == 0


def test_a_mistyped_setting_is_refused_at_the_start():
    environment = {"kind": "reasoning-gym", "name": "chain_sum", "args": {"terms": 3}}
    with (
        pytest.raises(UserError, match=r"^spec.environment.args.terms: .* choose from min_terms"),
        serving(environment),
    ):
        pass
