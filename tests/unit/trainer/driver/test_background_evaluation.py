"""Evaluations that the engines generate while the real loop takes further steps."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count
from unittest.mock import Mock, call

import pandas
import pytest

from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver import evaluation
from nrl_trainer.driver.watchdog import Interrupted
from tests.support.common import write_rows
from tests.support.trainer.loop_driver import Driver
from tests.support.trainer.simulated_engines import SimulatedEngine, World, simulate_calls

HELD_OUT_ROWS = 5


@pytest.fixture
def driver_with(tmp_path, project):
    write_rows(tmp_path / "held.jsonl", [{"prompt": f"held {number}?"} for number in range(HELD_OUT_ROWS)])
    folders = (tmp_path / f"run-{number}" for number in count())
    settings = {
        "data": {"eval": [{"name": "held", "path": str(tmp_path / "held.jsonl")}]},
        "training": {"steps": 8},
        "evaluation": {"everySteps": 3, "atStart": False, "atEnd": False},
        "checkpoints": {"everySteps": 100},
        "rollout": {"maxStaleness": 2},
        "cluster": {"rollout": {}},
    }
    return lambda **changes: Driver(next(folders), project, **settings | changes)


def evaluated_steps(driver):
    return [row["step"] for row in driver.run.metrics_writer.evaluations]


def hold_evaluations_until(driver, has_ended):
    driver.router.is_slow = lambda prompt: "held" in prompt and not has_ended()


def test_training_goes_on_and_the_engines_keep_their_weights_until_the_bound(driver_with):
    driver = driver_with(training={"steps": 7}, evaluation={"everySteps": 100, "atStart": False, "atEnd": False})
    driver.run.schedule.evaluates = lambda state: state.step == 2
    hold_evaluations_until(driver, lambda: driver.run.step == 5)
    known_at_the_next_sync = []
    driver.after["sync 5"] = lambda: known_at_the_next_sync.extend(evaluated_steps(driver))
    events = [event for event in driver.train() if event != "submit"]
    assert events[events.index("sync 2") :][:5] == ["sync 2", "update", "update", "update", "sync 5"]
    assert known_at_the_next_sync == evaluated_steps(driver) == [2]
    rows = pandas.read_parquet(driver.run.directory.rollouts)
    assert list(rows[rows["split"] == "eval"]["weight_version"]) == [2] * HELD_OUT_ROWS
    assert max(driver.column("staleness")) == 2


@pytest.mark.parametrize("failed_writes", [0, 2])
def test_the_evaluated_step_is_saved_and_not_pruned_until_it_has_its_metrics(driver_with, monkeypatch, failed_writes):
    add_metrics = StoredCheckpoint.add_metrics
    tries = count()

    def add_metrics_after_an_outage(stored, metrics):
        if next(tries) < failed_writes:
            raise OSError("the bucket is down")
        add_metrics(stored, metrics)

    monkeypatch.setattr(StoredCheckpoint, "add_metrics", add_metrics_after_an_outage)
    checkpoints = {"everySteps": 1, "keep": 1, "best": {"metric": "eval/held/reward"}}
    driver = driver_with(training={"steps": 7}, checkpoints=checkpoints, rewards=[{"name": "regex", "pattern": "c"}])
    driver.commits_checkpoints = True
    driver.router.script = lambda prompt: "abc" if driver.router.version == 3 else "a"
    hold_evaluations_until(driver, lambda: driver.run.step >= driver.router.version + 2 or driver.run.step == 7)
    driver.train()
    best, *others = reversed(driver.run.directory.checkpoints.complete())
    assert evaluated_steps(driver) == [3, 6]
    assert [stored.step for stored in (best, *others)] == [3, 7]
    assert best.manifest.metrics["eval/held/reward"] == driver.run.metrics_writer.evaluation(3)["eval/held/reward"]


def test_a_new_attempt_adds_the_metrics_that_the_last_one_did_not_get_to(driver_with):
    driver = driver_with(training={"steps": 2}, checkpoints={"everySteps": 2})
    driver.commits_checkpoints = True
    driver.train()
    driver.run.metrics_writer.add_evaluation(2, {"eval/held/reward": 0.5})
    driver.train()
    assert driver.run.directory.checkpoints.complete()[0].manifest.metrics["eval/held/reward"] == 0.5


def test_each_scored_chunk_counts_as_progress(driver_with, monkeypatch):
    monkeypatch.setattr(evaluation, "_MAX_CHUNK_SIZE", 2)
    driver = driver_with(training={"steps": 5})
    driver.run.watchdog.advance = Mock()
    driver.train()
    assert driver.run.watchdog.advance.call_args_list.count(call("scoring for the evaluation of step 3")) == 3


def test_a_step_is_saved_for_its_evaluation_only_if_that_chooses_the_best(driver_with):
    by_evaluation = driver_with(checkpoints={"everySteps": 100, "best": {"metric": "eval/held/reward"}})
    assert [event for event in by_evaluation.train() if "save" in event] == ["save 3", "save 6"]
    assert [event for event in driver_with().train() if "save" in event] == []


def test_the_run_waits_for_the_first_evaluation_and_for_the_last(driver_with):
    driver = driver_with(evaluation={"everySteps": 3})
    at_first_update = []
    driver.after["update"] = lambda: at_first_update.extend(evaluated_steps(driver))
    driver.train()
    assert at_first_update == [0]
    assert evaluated_steps(driver) == [0, 3, 6, 8]


def test_an_evaluation_that_a_stop_cut_short_is_made_up_for_by_the_resumed_run(driver_with):
    stopped = driver_with()
    hold_evaluations_until(stopped, lambda: stopped.run.step == 4 and stopped.stop())
    with pytest.raises(Interrupted):
        stopped.train()
    stopped.run.halt_and_save()
    assert evaluated_steps(stopped) == []

    resumed = driver_with(state=TrainState.from_manifest(stopped.manifests[-1]))
    first_step = resumed.run.step
    resumed.train()
    assert first_step in (4, 5)
    assert evaluated_steps(resumed) == [first_step, 6]


def test_an_error_of_the_rollouts_during_an_update_does_not_cost_that_step(driver_with):
    driver = driver_with()
    driver.after["update"] = lambda: setattr(driver.router, "poll", Mock(side_effect=ConnectionError))
    with pytest.raises(ConnectionError):
        driver.train()
    assert driver.run.step == 1
    assert driver.run.can_save


class VersionTellingEngine(SimulatedEngine):
    """Each completion's log-prob is the version of the weights with which it ended. It dies often."""

    death_rate = 0.06

    def exchange(self, new_batches, *_):
        report = super().exchange(new_batches)
        for batch in getattr(report, "finished_batches", {}).values():
            batch[:] = [replace(done, logprobs=[self._world.version] * len(done.tokens)) for done in batch]
        return report


def test_every_token_has_the_evaluated_weights_although_engines_die(driver_with, monkeypatch, caplog):
    simulate_calls(monkeypatch)
    monkeypatch.setattr(evaluation, "_MAX_CHUNK_SIZE", 2)
    seen = Counter()
    for seed in range(10):
        rng = random.Random(seed)
        world = World(rng, VersionTellingEngine)
        max_staleness = rng.randint(1, 4)
        driver = driver_with(
            router=world.router,
            pool=world,
            training={"steps": 25},
            evaluation={"everySteps": 8, "atStart": False},
            rollout={"maxStaleness": max_staleness},
        )
        driver.run.rollout_writer = Mock()
        caplog.clear()
        driver.train()

        stored = [added.args[0] for added in driver.run.rollout_writer.add.call_args_list]
        num_rows = Counter()
        for position, rows in enumerate(stored):
            if rows.split == "eval":
                for group in rows.generated:
                    completion = group.episodes[0].samples[0].completion
                    assert {completion.weight_version, *completion.logprobs} == {rows.step}, seed
                num_rows[rows.step] += len(rows.generated)
                seen["overlapped with steps"] += stored[position - 1].step > rows.step
        assert num_rows == dict.fromkeys(evaluated_steps(driver), HELD_OUT_ROWS), seed
        assert evaluated_steps(driver)[-1] == 25
        assert max(driver.column("staleness")) <= max_staleness
        seen["abandoned"] += "all engines with its weights were lost" in caplog.text
        seen["made up for"] += any(step % 8 for step in evaluated_steps(driver)[:-1])
    assert min(seen.values()) >= 2, seen
