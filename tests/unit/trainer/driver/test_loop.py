"""What the loop asks of the workers, and in which order."""

from itertools import cycle
from unittest.mock import Mock

import pandas
import pytest
import ray

from nrl_api.errors import UserError
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver import worker_configs
from nrl_trainer.driver.watchdog import Interrupted
from nrl_trainer.samples import SamplingFilter
from tests.support.trainer.loop_driver import Driver


@pytest.fixture
def driver(tmp_path, project):
    was_connected = ray.is_initialized()
    yield lambda **changes: Driver(tmp_path, project, **changes)
    assert ray.is_initialized() == was_connected


def test_a_step_syncs_generates_and_updates_and_every_second_one_is_saved(driver):
    driver = driver()
    assert driver.train() == [
        *["sync 0", "submit", "update"],
        *["sync 1", "submit", "update", "save 2"],
        *["sync 2", "submit", "update"],
    ]
    state = driver.run.state
    assert (state.step, state.cursor, state.updates) == (3, 6, 3)
    assert [(manifest.step, manifest.cursor, manifest.updates) for manifest in driver.manifests] == [(2, 4, 2)]
    assert driver.column("staleness") == [0, 0, 0]


def test_with_staleness_the_next_batch_is_submitted_before_the_update(driver):
    driver = driver(rollout={"maxStaleness": 1}, cluster={"rollout": {}})
    assert driver.train() == [
        *["sync 0", "submit", "submit", "update"],
        *["sync 1", "submit", "update", "save 2"],
        *["sync 2", "update"],
    ]
    assert driver.column("staleness") == [0, 1, 1]


def test_colocated_engines_are_offloaded_before_each_update(driver):
    assert driver(offloads=True, training={"steps": 1}).train() == ["sync 0", "submit", "offload engines", "update"]


def test_an_evaluation_has_the_newest_weights_and_is_in_its_checkpoint(driver, project):
    driver = driver(
        data={"eval": [{"name": "test", "path": str(project / "sums.jsonl")}]}, evaluation={"everySteps": 2}
    )
    assert driver.train() == [
        *["sync 0", "submit"],
        *["submit", "update"],
        *["sync 1", "submit", "update", "sync 2", "submit", "save 2"],
        *["submit", "update", "sync 3", "submit"],
    ]
    assert [row["step"] for row in driver.run.metrics_writer.evaluations] == [0, 2, 3]
    assert "eval/test/reward" in driver.manifests[0].metrics


def test_a_resumed_run_goes_on_with_the_prompts_and_seeds_of_an_uninterrupted_one(driver):
    uninterrupted = driver()
    uninterrupted.train()
    resumed = driver(state=TrainState.from_manifest(uninterrupted.manifests[0]))
    assert resumed.train() == ["sync 2", "submit", "update"]
    assert resumed.router.batches == uninterrupted.router.batches[2:]


def test_dynamic_sampling_draws_more_rounds_and_moves_the_cursor_past_all_of_them(driver):
    driver = driver(algorithm={"groupSize": 2, "sampling": "dynamic", "maxRounds": 3}, training={"steps": 1})
    assert driver.train() == ["sync 0", "submit", "submit", "submit", "update"]
    assert driver.run.state.cursor == 6
    assert driver.column("keptShare") == [0]


def test_with_dynamic_sampling_the_epochs_end_when_their_rows_have_been_drawn(driver, project):
    algorithm = {"groupSize": 2, "sampling": "dynamic", "maxRounds": 2, "roundSize": 3}
    training = {"steps": None, "epochs": 1.5, "schedule": {"decay": "linear"}, "learningRate": 0.3}
    data = {"eval": [{"path": str(project / "sums.jsonl")}]}
    driver = driver(algorithm=algorithm, training=training, data=data, evaluation={"atStart": False})
    driver.train()
    assert driver.run.inputs.total_steps == 5
    assert driver.column("rows") == [6, 12, 18]
    assert driver.column("learningRate") == pytest.approx([0.3, 0.2, 0.1])
    assert driver.column("rewardErrors") == [0, 0, 0]
    assert [row["step"] for row in driver.run.metrics_writer.evaluations] == [3]


def test_the_filter_compares_one_reward_where_the_sum_would_differ(driver):
    def kept_share(**algorithm):
        rewards = [{"name": "length"}, {"name": "regex", "pattern": "a"}]
        changed = driver(algorithm={"groupSize": 2, "sampling": "dynamic"} | algorithm, rewards=rewards)
        texts = cycle(["a", "ab"])
        changed.router.script = lambda prompt: next(texts)
        changed.train()
        return changed.column("keptShare")[0]

    assert kept_share() == 1
    assert kept_share(filterMetric="regex") == 0
    with pytest.raises(UserError, match=r"spec\.algorithm\.filterMetric: regexp is none of .* did you mean regex"):
        kept_share(filterMetric="regexp")


def test_an_evaluation_set_has_its_own_sampling_settings(driver, project):
    rows = {"path": str(project / "sums.jsonl"), "maxRows": 1}
    eval_sets = [rows | {"name": "own", "topP": 1, "topK": 0, "maxNewTokens": 20}, rows | {"name": "same"}]
    driver = driver(data={"eval": eval_sets, "maxPromptTokens": 32}, rollout={"topP": 0.9, "topK": 5})
    driver.train()
    engine = worker_configs.engine_config(driver.run.spec, driver.run.inputs.model, "float32")
    own, same, training = map(engine.sampling_settings, driver.router.requests[:3])
    assert (own.sampling_filter, own.max_tokens) == (None, 20)
    assert (same.sampling_filter, same.max_tokens) == (SamplingFilter(0.9, 5), 8)
    assert (training.sampling_filter, training.max_tokens) == (SamplingFilter(0.9, 5), 8)
    assert engine.max_length == 32 + 20


def test_the_warm_up_needs_no_engine_and_its_end_resets_the_optimizer_and_the_cursor(driver, project):
    driver = driver(warmUp={"steps": 1}, data={"warmUp": {"path": str(project / "sums.jsonl")}}, training={"steps": 1})
    assert driver.train() == ["update", "reset optimizer", "sync 1", "submit", "update", "save 2"]
    assert (driver.run.state.cursor, driver.run.state.updates) == (2, 1)


def test_a_stop_while_generating_saves_the_last_finished_step(driver):
    driver = driver()
    driver.after["sync 1"] = driver.stop
    driver.router.is_slow = lambda prompt: driver.router.version == 1
    with pytest.raises(Interrupted):
        driver.train()
    driver.run.halt_and_save()
    assert driver.events == ["sync 0", "submit", "update", "sync 1", "submit", "save 1"]


def test_a_step_that_is_aborted_between_its_updates_is_not_saved(driver):
    driver = driver(algorithm={"groupSize": 2, "updates": {"miniBatches": 2}})
    driver.after["update"] = driver.stop
    with pytest.raises(Interrupted):
        driver.train()
    assert not driver.run.can_save
    driver.run.halt_and_save()
    assert driver.events == ["sync 0", "submit", "update"]
    assert driver.run.state == TrainState()


def test_a_request_to_save_is_served_while_the_engines_generate(driver):
    driver = driver(training={"steps": 2})
    driver.after["sync 1"] = lambda: setattr(driver.channel, "save_request", "now")
    driver.router.is_slow = lambda prompt: driver.router.version == 1 and "save 1" not in driver.events
    assert driver.train() == ["sync 0", "submit", "update", "sync 1", "submit", "save 1", "update", "save 2"]
    assert driver.channel.send.call_args.args[0].answer.step == 1


def test_after_a_failed_sync_the_run_does_not_save(driver):
    driver = driver()
    driver.after["sync 1"] = Mock(side_effect=ConnectionError)
    with pytest.raises(ConnectionError):
        driver.train()
    assert not driver.run.can_save


def test_every_completion_is_stored_with_its_advantage_by_the_time_of_a_checkpoint(tmp_path, project):
    held_out = {"eval": [{"name": "held", "path": str(project / "sums.jsonl")}]}
    driver = Driver(tmp_path, project, data=held_out, algorithm={"groupSize": 2, "sampling": "dynamic", "maxRounds": 2})
    at_checkpoint = []
    driver.after["save 2"] = lambda: at_checkpoint.append(pandas.read_parquet(tmp_path / "rollouts"))
    driver.train()
    (rows,) = at_checkpoint
    training = rows[rows["split"] == "train"]
    # All rewards are equal, so each step draws two rounds of two prompts, and learns from the first round.
    assert list(training["step"]) == [1] * 8 + [2] * 8
    assert list(training["advantage"].isna()) == ([False] * 4 + [True] * 4) * 2
    assert training["row_id"].nunique() == 8
    assert training["reward"].mean() == pytest.approx(driver.column("reward")[0])
    evaluation = rows[rows["split"] == "eval"]
    assert set(evaluation["source"]) == {"held"}
    assert list(evaluation["row_id"]) == list(range(len(driver.run.inputs.data.eval_prompts["held"])))
