"""Which setting a run changes next when a GPU runs out of memory, and how long the change lasts."""

import json

import pytest

from nrl_api.causes import Cause
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.status import MemoryAdjustment
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.driver import out_of_memory
from nrl_trainer.driver.out_of_memory import ENGINE_SHARE, MICRO_BATCH, OFFLOAD, RECOMPUTATION, MemoryAdjustments
from nrl_trainer.resuming import run_record
from nrl_trainer.rollout.engine_pool import EnginesLost
from tests.support.common import spec

COLOCATED = {"cluster": {"trainer": {"gpus": 1}}, "rollout": {"engine": "vllm"}}
DISAGGREGATED = {"cluster": {"trainer": {"gpus": 1}, "rollout": {"gpus": 1}}, "rollout": {"engine": "vllm"}}
OUT_OF_MEMORY = AttemptEnded(outcome="Failed", cause=Cause.GPU_MEMORY, message="No room")
IN_TRAINER = RuntimeError("ray::TrainWorker.train_step() (pid=1) CUDA out of memory")


def all_changes(run_spec, consumer, micro_batch_tokens):
    """Returns what a run tries if it keeps running out of memory in the same way."""
    earlier = []
    while change := out_of_memory.next_change(run_spec, earlier, consumer, micro_batch_tokens):
        earlier.append(MemoryAdjustment(field=change[0], value=json.dumps(change[1]), attempt=1))
    return [(adjustment.field, json.loads(adjustment.value)) for adjustment in earlier]


@pytest.mark.parametrize(
    ("changes", "consumer", "micro_batch_tokens", "expected"),
    [
        (
            COLOCATED,
            "trainer",
            3000,
            [(MICRO_BATCH, 1500), (MICRO_BATCH, 750), (MICRO_BATCH, 375), (RECOMPUTATION, True), (OFFLOAD, True)],
        ),
        (COLOCATED, "trainer", 0, [(RECOMPUTATION, True), (OFFLOAD, True)]),
        (COLOCATED, "trainer", None, [(OFFLOAD, True)]),
        (COLOCATED | {"training": {"recomputeActivations": True, "offload": True}}, "trainer", 0, []),
        (COLOCATED, "engine", 3000, [(OFFLOAD, True), (ENGINE_SHARE, 0.65), (ENGINE_SHARE, 0.55)]),
        (COLOCATED, "engine cache", None, [(OFFLOAD, True)]),
        (DISAGGREGATED, "engine", None, [(ENGINE_SHARE, 0.75), (ENGINE_SHARE, 0.65)]),
        (DISAGGREGATED, "engine cache", None, []),
        (DISAGGREGATED | {"rollout": {"engine": "transformers"}}, "engine", None, []),
        (
            DISAGGREGATED | {"rollout": {"engine": "vllm", "engineArgs": {"gpu_memory_utilization": 0.45}}},
            "engine",
            None,
            [(ENGINE_SHARE, 0.35)],
        ),
    ],
)
def test_the_cheapest_change_comes_first_and_the_changes_end(changes, consumer, micro_batch_tokens, expected):
    assert all_changes(spec(**changes), consumer, micro_batch_tokens) == expected


@pytest.mark.parametrize(
    ("error", "consumer"),
    [
        (IN_TRAINER, "trainer"),
        (RuntimeError("ray::EngineWorker.exchange() CUDA out of memory"), "engine"),
        (RuntimeError("ray::EngineWorker.start() No available memory for the cache blocks"), "engine cache"),
        (EnginesLost("engines were lost 4 times; the last failed (CUDA out of memory)"), "engine"),
        (RuntimeError("ray::AuxiliaryWorker.start() CUDA out of memory"), None),
        (RuntimeError("CUDA out of memory"), None),
    ],
)
def test_only_the_trainer_and_the_engines_are_adjusted(error, consumer):
    assert out_of_memory.consumer_of(error) == consumer


@pytest.fixture
def begin_attempt(tmp_path):
    directory = RunDirectory(tmp_path / "run")

    def begin(attempt, **changes):
        folders = {"run_directory": str(directory.path), "channel": str(tmp_path), "door": str(tmp_path)}
        job_config = TrainingJobConfig(name="a", attempt=attempt, spec=spec(**COLOCATED | changes), **folders)
        channel = Channel(tmp_path, attempt)
        record = run_record.claim_directory(directory, job_config, {})
        adjustments = MemoryAdjustments(job_config.spec, directory, channel, attempt)
        run_record.record_start(directory, record, job_config, 0, None)
        return adjustments, channel

    return begin


def test_a_change_is_reported_and_lasts_until_the_user_edits_the_settings(begin_attempt):
    first, channel = begin_attempt(1)
    result = first.after_failure(OUT_OF_MEMORY, IN_TRAINER, micro_batch_tokens=1000)
    assert result.is_adjusted
    assert result.message == f"The trainer ran out of GPU memory, so the run goes on with {MICRO_BATCH}: 500"
    expected = [MemoryAdjustment(field=MICRO_BATCH, value="500", attempt=1)]
    assert channel.summary().memory_adjustments == expected

    for attempt in (2, 3):
        later, channel = begin_attempt(attempt, training={"learningRate": attempt / 1000})
        assert later.adjusted_spec.training.max_tokens_per_device == 500
        assert channel.summary().memory_adjustments == expected

    edited, channel = begin_attempt(4, training={"maxTokensPerDevice": 800})
    assert edited.adjusted_spec.training.max_tokens_per_device == 800
    assert channel.summary().memory_adjustments == []


def test_another_failure_changes_nothing(begin_attempt):
    adjustments, channel = begin_attempt(1)
    crashed = AttemptEnded(outcome="Failed", cause=Cause.CRASHED, message="It died")
    assert adjustments.after_failure(crashed, IN_TRAINER, micro_batch_tokens=1000) == crashed
    assert channel.summary().memory_adjustments == []


def test_a_change_that_cannot_be_stored_earns_no_free_retry(begin_attempt, monkeypatch):
    def refuse(*_):
        raise OSError("the disk is full")

    adjustments, _ = begin_attempt(1)
    monkeypatch.setattr(RunDirectory, "write_record", refuse)
    assert adjustments.after_failure(OUT_OF_MEMORY, IN_TRAINER, micro_batch_tokens=1000) == OUT_OF_MEMORY
