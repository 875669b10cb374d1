import json
from collections import Counter

import pytest
from pydantic import ValidationError

from nrl_trainer.data.curriculum import CurriculumOrder
from nrl_trainer.data.dataset import RowMixture
from nrl_trainer.experience import Episode, Group, Prompt
from tests.support.common import spec, write_rows
from tests.support.trainer.rows import data_sets

ROUND = 10
EASY, HARD, MIXED = [1, 1], [0, 0], [0, 1]


class Rows:
    """A data set in its file's order."""

    def __init__(self, size, field="train"):
        self.size = size
        self.field = field

    def identify(self, cursor, count):
        return [(self.field, position % self.size) for position in range(cursor, cursor + count)]

    def take(self, cursor, count):
        return [Prompt("", "", [], {}, field, row_index=index) for field, index in self.identify(cursor, count)]


def run_spec(staleness=0, **settings):
    separate_engines = {"cluster": {"rollout": {}}} if staleness else {}
    rollout = {"maxStaleness": staleness}
    return spec(data={"curriculum": settings}, training={"batchSize": ROUND}, rollout=rollout, **separate_engines)


def group(prompt, rewards):
    """Besides `right`, the reward has a part that always differs."""
    return Group(prompt, [Episode((), "", reward=reward, parts={"right": round(reward)}) for reward in rewards])


def upcoming_prompts(order, count):
    return [order._rows.take(position, 1)[0] for position in order.upcoming(count)]


def draw(order, rounds, rewards_of):
    drawn = []
    for _ in range(rounds):
        prompts = upcoming_prompts(order, ROUND)
        order.finish_round([group(prompt, rewards_of(prompt)) for prompt in prompts], order.upcoming(ROUND))
        drawn += [(prompt.field, prompt.row_index) for prompt in prompts]
    return drawn


def every_tenth(informative, otherwise):
    return lambda prompt: otherwise[prompt.row_index % len(otherwise)] if prompt.row_index % 10 else informative


@pytest.mark.parametrize(
    ("settings", "otherwise"),
    [
        ({}, [EASY, HARD]),
        ({"hardBelow": 0.2, "easyAbove": 0.8}, [[0.9, 1], [0, 0.1]]),
        ({"metric": "right"}, [[0.9, 1], [0, 0.1]]),
    ],
)
def test_rows_that_are_too_easy_or_too_hard_fall_to_the_lowest_chance(settings, otherwise):
    order = CurriculumOrder(run_spec(**settings), Rows(100), 0, None)
    drawn = [index for _, index in draw(order, 400, every_tenth(MIXED, otherwise))]
    assert drawn[:100] == list(range(100))
    late = Counter(index % 10 == 0 for index in drawn[1000:])
    assert late[False] / late[True] == pytest.approx(90 * 0.02 / 10, rel=0.15)


def test_rows_whose_rewards_differ_keep_their_order():
    order = CurriculumOrder(run_spec(), Rows(25), 0, None)
    assert draw(order, 10, lambda _: [0.9, 1]) == Rows(25).identify(0, 100)
    assert order.skipped_share == 0


def test_a_hard_row_that_comes_within_reach_is_drawn_in_every_pass_again():
    order = CurriculumOrder(run_spec(), Rows(20), 0, None)
    draw(order, 50, every_tenth(MIXED, [HARD]))
    assert len(set(draw(order, 1000, lambda _: MIXED)[-20:])) == 20


def test_the_rows_of_each_source_have_their_own_streaks():
    mixture = RowMixture([Rows(10, "mixture[0]"), Rows(10, "mixture[1]")], [1, 1])
    order = CurriculumOrder(run_spec(), mixture, 0, None)
    drawn = draw(order, 50, lambda prompt: EASY if prompt.field == "mixture[0]" else MIXED)
    assert Counter(field for field, _ in drawn[200:])["mixture[0]"] < 30


@pytest.mark.parametrize("staleness", [0, 2])
def test_it_goes_on_from_its_stored_state_with_the_prompts_that_it_has_promised(staleness):
    rewards_of = every_tenth(MIXED, [EASY, HARD])
    order = CurriculumOrder(run_spec(staleness), Rows(30), 0, None)
    draw(order, 7, rewards_of)
    resumed = CurriculumOrder(run_spec(staleness), Rows(30), 7 * ROUND, json.loads(json.dumps(order.state)))
    promised = [(prompt.field, prompt.row_index) for prompt in upcoming_prompts(order, (staleness + 1) * ROUND)]
    expected = draw(order, 20, rewards_of)
    assert draw(resumed, 20, rewards_of) == expected
    assert expected[: len(promised)] == promised


def test_a_data_set_identifies_the_rows_that_it_gives(tmp_path):
    rows = [{"prompt": "a" * (500 if index == 2 else 1 + index)} for index in range(6)]
    prompts = data_sets(write_rows(tmp_path / "rows.jsonl", rows), maxPromptTokens=100).prompts
    assert len(prompts) == 5
    assert prompts.identify(3, 9) == [(prompt.field, prompt.row_index) for prompt in prompts.take(3, 9)]


def test_settings_under_which_it_could_tell_nothing_are_refused():
    with pytest.raises(ValidationError, match="needs hardBelow or easyAbove"):
        spec(algorithm={"name": "ppo"}, data={"curriculum": {}})
    with pytest.raises(ValidationError, match="must be less than easyAbove"):
        run_spec(hardBelow=0.5, easyAbove=0.5)
