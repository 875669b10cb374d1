"""The real loop, learner, rollout manager and checkpointer, with stand-ins for the processes that Ray would start."""

from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import Mock

import pandas
import pytest
import ray

from nrl_api.errors import UserError
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import loop
from nrl_trainer.actors.train_group import ModelPass, TrainGroup, UpdateResult
from nrl_trainer.backends.protocol import BackendConfig, PassAborted, SaveResult
from nrl_trainer.checkpointing.checkpointer import Checkpointer
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver import worker_configs
from nrl_trainer.driver.learner import Learner
from nrl_trainer.driver.run import Run
from nrl_trainer.driver.watchdog import Interrupted
from nrl_trainer.metrics.writer import MetricsWriter
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.single_turn import SingleTurnSampler
from nrl_trainer.samples import SamplingFilter
from nrl_trainer.stored_rollouts.writer import RolloutWriter
from tests.support.trainer.checking import checked_inputs
from tests.support.trainer.workflow_bench import ScriptedRouter


class FakeWatchdog:
    stop_time = None

    def advance(self, activity=None):
        """Does nothing, since nothing here can stall."""

    def check(self):
        if self.stop_time is not None:
            self.interrupt()

    def interrupt(self):
        raise Interrupted

    @contextmanager
    def interruptible(self):
        yield


class FakeTrainGroup(TrainGroup):
    """Its one worker is the driver, whose `events` it adds to."""

    def compute_logprobs(self, samples, role, unit_size=1):
        return [sample.completion.rollout_logprobs for sample in samples]

    def train_step(self, samples, objective, lr, role="policy", unit_size=1):
        if self.observer.should_abort(seconds_left=10**6):
            raise PassAborted
        self.workers[0].happen("update" if lr else "measure")
        self.observer.on_pass_end(ModelPass(role, [[samples]], updated=lr is not None, seconds=0))
        return UpdateResult(loss=0.5, means={}, grad_norm=1)

    def reset_optimizer(self):
        self.workers[0].happen("reset optimizer")

    def begin_save(self, folder, contents, commit, copy):
        manifest = commit.args[-1]
        self.workers[0].manifests.append(manifest)
        self.workers[0].happen(f"save {manifest.step}")

    def save_result(self, wait, deadline=None):
        return SaveResult(seconds=0)


class Driver:
    """A run whose `events` say what the workers were asked to do. `after` has what a test does at an event."""

    def __init__(self, folder, project, state=None, offloads=False, **changes):
        self.events = []
        self.manifests = []
        self.after = {}
        self.channel = SimpleNamespace(save_request=None, send=Mock())
        training = {"steps": 3, "batchSize": 2} | changes.pop("training", {})
        data = {"train": {"path": str(project / "sums.jsonl")}} | changes.pop("data", {})
        defaults = {"rewards": [{"name": "length"}], "algorithm": {"groupSize": 2}, "checkpoints": {"everySteps": 2}}
        inputs = checked_inputs(
            model={"name": str(project / "model")}, training=training, data=data, **defaults | changes
        )
        spec = inputs.spec
        state = state or TrainState()
        directory = RunDirectory(folder)
        directory.take_over(1)
        writer = MetricsWriter(directory, 1, [], [])
        train_group = FakeTrainGroup(BackendConfig("", "float32", False, spec.training), [self], [0])
        self.router = ScriptedRouter(inputs.model.tokenizer, lambda prompt: "abc")
        self.router.engines = [Mock()]
        self.router.flush = lambda: self.happen("submit")
        weight_sync = Mock(offloads=offloads, update_engines=self._sync)
        weight_sync.offload_engines = lambda engines: self.happen("offload engines")
        sampler = SingleTurnSampler(self.router, inputs.model.tokenizer, None, inputs.model.stop_tokens)
        rollouts = RolloutManager(
            spec.rollout, self.router, sampler, inputs.scorer, weight_sync=weight_sync, on_gpus=offloads
        )
        self.run = Run(
            inputs,
            directory,
            Mock(),
            writer,
            RolloutWriter(spec, directory, 1),
            FakeWatchdog(),
            state,
            rollouts=rollouts,
            learner=Learner(spec, inputs.algorithm_fns, train_group, inputs.longest_length_limit, inputs.total_steps),
            checkpointer=Checkpointer(
                spec.checkpoints, 1, directory, writer, train_group, Mock(), self.channel, state.step
            ),
        )

    def happen(self, event):
        self.events.append(event)
        self.after.pop(event, lambda: None)()

    def stop(self):
        self.run.watchdog.stop_time = 0

    def train(self):
        loop.train(self.run)
        return self.events

    def column(self, name):
        return [row[name] for row in self.run.metrics_writer.rows]

    def _sync(self, engines, version):
        self.router.version = version
        self.happen(f"sync {version}")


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
