"""The real loop, stream and router, on simulated engines that are slow at random and die, in a run that restarts."""

import random
from collections import Counter
from itertools import count

import pytest

from nrl_api.errors import UserError
from nrl_api.storage.records import CheckpointManifest
from nrl_trainer import loop
from nrl_trainer.actors.engine_worker import EngineReport
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.data.position_order import PositionOrder
from nrl_trainer.driver.watchdog import Interrupted
from nrl_trainer.rollout.group_schedule import GroupSchedule
from nrl_trainer.samples import Completion
from tests.support.common import write_rows
from tests.support.trainer.loop_driver import Driver
from tests.support.trainer.simulated_engines import SimulatedEngine, World, simulate_calls

STEPS = 12
BATCH_SIZE = 3


@pytest.fixture
def simulated_calls(monkeypatch):
    simulate_calls(monkeypatch)


def train_with_crashes(folder, project, rng, changes):
    """Returns the groups that each step drew, the state at the end, and counts of what has happened."""
    drawn_by_step = {}
    state = TrainState()
    events = Counter()
    for attempt in count():
        world = World(rng)
        driver = Driver(folder / str(attempt), project, state, router=world.router, pool=world, **changes)
        finish_step = driver.run.finish_step

        def record_and_maybe_crash(batch, *arguments, driver=driver, finish_step=finish_step):
            finish_step(batch, *arguments)
            drawn_by_step[driver.run.step] = batch.scored
            if rng.random() < 0.15:
                raise Interrupted

        submit = driver.run.rollouts.submit

        def require_whole_round(request, submit=submit):
            assert len(request.prompts) == BATCH_SIZE, "one bad row would be too large a share of fewer"
            submit(request)

        driver.run.rollouts.submit = require_whole_round
        driver.run.finish_step = record_and_maybe_crash
        try:
            driver.train()
        except Interrupted:
            events["restarts"] += 1
        else:
            break
        finally:
            events["deaths"] += world.num_deaths
        if driver.manifests:
            state = TrainState.from_manifest(CheckpointManifest.model_validate(driver.manifests[-1].document()))
            events["resumes with prompts passed over"] += bool(state.passed_over)
    return drawn_by_step, driver.run.state, events


@pytest.mark.usefixtures("simulated_calls")
def test_no_prompt_is_lost_or_repeated_and_no_token_is_too_stale(tmp_path, project):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{number}?"} for number in range(500)])
    all_events = Counter()
    for seed in range(12):
        rng = random.Random(seed)
        max_staleness = rng.randint(1, 4)
        sampling = rng.choice([{}, {}, {"sampling": "dynamic", "maxRounds": 3}])
        curriculum = {"curriculum": {}} if seed % 4 == 3 else {}
        changes = {
            "data": {"train": {"path": str(tmp_path / "rows.jsonl")}, "shuffle": False} | curriculum,
            "algorithm": {"groupSize": 2} | sampling,
            "training": {"steps": STEPS, "batchSize": BATCH_SIZE},
            "rollout": {"maxStaleness": max_staleness, "weightSync": {"everySteps": rng.randint(1, 2)}},
            "cluster": {"rollout": {}},
        }
        drawn_by_step, state, events = train_with_crashes(tmp_path / str(seed), project, rng, changes)
        all_events += events

        assert sorted(drawn_by_step) == list(range(1, STEPS + 1))
        rows = [group.prompt.row_index for step in sorted(drawn_by_step) for group in drawn_by_step[step]]
        # Dynamic sampling may end a run with prompts under way, which a longer run would go on with.
        waiting = state.curriculum["chosen"] if curriculum else state.passed_over or []
        waiting = [position for position in waiting if position < max(rows)]
        assert sorted(rows + waiting) == list(range(max(rows) + 1)), seed
        assert state.cursor == len(rows)
        if not sampling:
            assert sorted(rows) == list(range(STEPS * BATCH_SIZE)), seed
        for step, groups in drawn_by_step.items():
            oldest = min(episode.weight_version for group in groups for episode in group.episodes)
            assert step - 1 - oldest <= max_staleness, seed
        all_events["runs out of order"] += rows != sorted(rows)
    assert min(all_events.values()) >= 3, all_events
    assert len(all_events) == 4, all_events


def test_a_step_goes_on_without_a_slow_group_until_that_is_due():
    schedule = GroupSchedule(round_size=2, max_staleness=1)
    assert schedule.room(version=0, engine_version=0, total_steps=9) == 4
    schedule.admit(range(4), engine_version=0)
    for position in (1, 2, 3):
        schedule.finish(position, "done")
    assert list(schedule.take_round(version=0)) == [1, 2]

    assert schedule.room(version=1, engine_version=1, total_steps=9) == 2
    schedule.admit([4, 5], engine_version=1)
    schedule.finish(4, "done")
    assert schedule.take_round(version=1) is None
    schedule.finish(0, "done")
    assert list(schedule.take_round(version=1)) == [0, 3]


def test_nothing_begins_that_the_last_step_could_not_learn_from():
    assert GroupSchedule(round_size=2, max_staleness=4).room(version=7, engine_version=7, total_steps=9) == 4


def test_positions_that_were_passed_over_come_first_also_after_a_resume():
    order = PositionOrder(cursor=10, passed_over=None)
    order.remove([11, 14])
    assert order.upcoming(5) == [10, 12, 13, 15, 16]
    assert PositionOrder(12, order.passed_over).upcoming(5) == [10, 12, 13, 15, 16]
    order.remove([10, 13])
    assert order.upcoming(2) == [12, 15]


class FailuresEndFirst(SimulatedEngine):
    """Each batch is one group. That of a request's first row ends at once."""

    def exchange(self, new_batches, *_):
        for batch_id, requests in new_batches.items():
            self._ticks_left[batch_id] = 1 if requests[0].group == 0 else 5
            completion = Completion([5], [-1.0], weight_version=self._world.version)
            self._completions[batch_id] = [completion] * len(requests)
        self._ticks_left = {batch_id: ticks - 1 for batch_id, ticks in self._ticks_left.items() if ticks}
        return EngineReport({key: self._completions.pop(key) for key, left in self._ticks_left.items() if not left}, 0)


def applies_where_the_row_says(completions, applies):
    return [1.0 if does_apply else None for does_apply in applies]


@pytest.mark.usefixtures("simulated_calls")
@pytest.mark.parametrize("failing_rows_of_three", [1, 2])
def test_errors_count_as_a_share_of_the_prompts_and_not_of_the_groups_that_end_first(
    tmp_path, project, monkeypatch, failing_rows_of_three
):
    monkeypatch.setattr("nrl_trainer.driver.streaming._MAX_NEW_ROUNDS", 3)  # Their first rows make up a round.
    rows = [{"prompt": f"{number}?", "applies": number % 3 >= failing_rows_of_three} for number in range(99)]
    write_rows(tmp_path / "rows.jsonl", rows)
    world = World(random.Random(0))
    world.router.set_engines([FailuresEndFirst(world)])
    driver = Driver(
        tmp_path / "run",
        project,
        router=world.router,
        data={"train": {"path": str(tmp_path / "rows.jsonl")}, "shuffle": False},
        rewards=[{"name": f"{__name__}:applies_where_the_row_says"}],
        training={"steps": 4, "batchSize": 3},
        rollout={"maxStaleness": 2},
    )
    if failing_rows_of_three == 2:
        with pytest.raises(UserError, match="only 2 of 6 completions"):
            driver.train()
    else:
        driver.train()
        assert driver.run.step == 4
        assert driver.run.state.cursor == 15  # The first round had only errors.


def test_engines_that_keep_up_with_the_trainer_stay_one_step_ahead(tmp_path, project):
    driver = Driver(tmp_path, project, training={"steps": 8}, rollout={"maxStaleness": 4})
    driver.train()
    assert driver.column("staleness") == [0, 1, 1, 1, 1, 1, 1, 1]


def test_engines_that_keep_the_trainer_waiting_get_ahead_up_to_the_bound(tmp_path, project):
    driver = Driver(tmp_path, project, training={"steps": 8}, rollout={"maxStaleness": 3})
    router = driver.router
    poll = router.poll

    def finish_one_request_for_each_wait(submissions, seconds):
        if seconds < loop._STREAM_POLL_SECONDS:
            return False
        later = dict(list(router.owed.items())[1:])
        router.owed = dict(list(router.owed.items())[:1])
        has_advanced = poll(submissions, seconds)
        router.owed = later
        return has_advanced

    router.poll = finish_one_request_for_each_wait
    driver.train()
    submits_by_step = " ".join(driver.events).split("update")
    assert [events.count("submit") for events in submits_by_step[:-1]] == [2, 2, 2, 1, 1, 0, 0, 0]
