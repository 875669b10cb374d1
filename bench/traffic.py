"""Measures what a completion token costs the driver in memory and in CPU time. It needs no cluster.

    scripted engines ──> router ──> sampler ──> batch and metrics ──> advantages ──> packing ──> scripted ranks

Ray and all of the driver's code between the two ends are the real ones. One actor answers for all engines, and another
for all ranks.
"""

import gc
import json
import os
import tempfile
import time
import tracemalloc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray._private import internal_api

from bench.measurement import Measurement
from bench.work import MODEL
from nrl_api.protocol.job_config import TRAINER_ENVIRONMENT, TrainingJobConfig
from nrl_api.schema.base import Json
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import arrays
from nrl_trainer.actors import placement
from nrl_trainer.actors.calls import Handle, remote, result_of
from nrl_trainer.actors.engine_worker import EngineReport
from nrl_trainer.actors.train_group import ModelPass, TrainGroup
from nrl_trainer.backends.model_state import MicroBatches
from nrl_trainer.backends.protocol import BackendConfig, Packing, RankMetrics
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat.completion_text import CompletionDecoder
from nrl_trainer.driver import garbage_collection
from nrl_trainer.driver.batches import BatchBuilder
from nrl_trainer.driver.learner import Learner
from nrl_trainer.driver.throughput import MfuMeter
from nrl_trainer.experience import Group, Prompt
from nrl_trainer.metrics import definitions
from nrl_trainer.models.flops import ModelFlops
from nrl_trainer.preflight.checks import check_run
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.rewards.protocol import TrlTrainerState
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.single_turn import SingleTurnSampler
from nrl_trainer.samples import Completion, Request

_GROUP_SIZE = 16
_PROMPT_TOKENS = 512
_COMPLETION_TOKENS = 2048
_VOCABULARY = 49_152
_WORD = " the"  # A token of English has about as many characters.
_WARM_UP_STEPS = 8  # The first use of a page of the object store costs more than the copy into it.
_REPEATS = 9
_MAX_BYTES = 10
_MAX_MICROSECONDS = 0.04
_CHECKOUT = Path(__file__).parents[1]


@dataclass(frozen=True)
class _Work:
    """The size of a step, and what the driver does in it."""

    name: str
    prompts: int
    replicas: int  # Of the engine, and as many data-parallel ranks.
    algorithm: Json = field(default_factory=dict)
    has_text: bool = False
    scores: bool = False
    has_target: bool = False

    @property
    def tokens(self) -> int:
        return self.prompts * _GROUP_SIZE * _COMPLETION_TOKENS


_WORKLOADS = (
    _Work("1M tokens", 32, 8, has_target=True),
    _Work("10M tokens", 320, 64, has_target=True),
    _Work("1M tokens on 64 ranks", 32, 64),
    _Work("1M tokens with their text", 32, 8, has_text=True),
    _Work("1M tokens with a reward function", 32, 8, scores=True),
    _Work("1M tokens with a KL loss", 32, 8, {"kl": {"coefficient": 0.01}}),
    _Work("1M tokens of PPO", 32, 8, {"name": "ppo"}),
)


class _ScriptedWorker:
    """Answers at once with random numbers, to the calls of an engine and to those of a rank."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._num_completions = 0
        self._text = ""

    def set_text(self, text: str) -> None:
        self._text = text

    def exchange(self, new_batches: Mapping[int, Sequence[Request]], _seconds: float, _client: str) -> EngineReport:
        finished = {batch_id: [self._completion() for _ in requests] for batch_id, requests in new_batches.items()}
        return EngineReport(finished, self._num_completions)

    def compute_logprobs(self, micro_batches: MicroBatches, _role: str) -> list[list[Sequence[float]]]:
        return [[self._logprobs() for _ in micro_batch] for micro_batch in micro_batches]

    def train_step(self, *_: object) -> RankMetrics:
        return RankMetrics(0.1, {"entropy": (1.0, 1), "logprobGap": (0.0, 1)}, 1.0)

    def wait_and_read_store(self, seconds: float) -> int:
        """Returns the bytes in Ray's object store, once the calls that wait behind this one have their arguments."""
        time.sleep(seconds)
        reply = internal_api.get_memory_info_reply(internal_api.get_state_from_address())
        return int(reply.store_stats.object_store_bytes_used)

    def _completion(self) -> Completion:
        self._num_completions += 1
        tokens = arrays.ints(self._random.integers(_VOCABULARY, size=_COMPLETION_TOKENS))
        own_text = f"{self._num_completions}{self._text}"  # A pickle would hold equal texts only once.
        return Completion(tokens, self._logprobs(), text=own_text if self._text else "")

    def _logprobs(self) -> Sequence[float]:
        return arrays.floats(-self._random.random(_COMPLETION_TOKENS, np.float32))


class _NoDecoder(CompletionDecoder):
    def starts_in_thinking(self, prompt: Sequence[int]) -> bool:
        return False


@dataclass
class _PassLog:
    """The observer of the ranks' passes."""

    passes: list[ModelPass] = field(default_factory=list)

    def on_wait(self) -> None:
        pass

    def on_micro_batch(self) -> None:
        pass

    def on_pass_end(self, model_pass: ModelPass) -> None:
        self.passes.append(model_pass)

    def should_abort(self, seconds_left: float) -> bool:
        return False


class _Driver:
    """The parts of the driver that a step's tokens pass through."""

    def __init__(self, work: _Work, inputs: RunInputs, engine: Handle[Any], rank: Handle[Any]) -> None:
        self._work = work
        self._inputs = inputs
        self._rows = np.random.default_rng(1).integers(_VOCABULARY, size=(work.prompts, _PROMPT_TOKENS)).tolist()
        model = inputs.model
        self._sampler = SingleTurnSampler(EngineRouter([engine] * work.replicas), model.tokenizer, None, ())
        result_of(remote(engine, _ScriptedWorker.set_text, _WORD * _COMPLETION_TOKENS if work.has_text else ""))
        if not work.has_text:
            self._sampler._decoder = _NoDecoder(model.tokenizer, ())
        config = BackendConfig("", "bfloat16", True, inputs.spec.training, packing=Packing.SHARED_PROMPTS)
        train_group = TrainGroup(config, [rank] * work.replicas, list(range(work.replicas)))
        self._learner = Learner(inputs.spec, inputs.algorithm_fns, train_group, inputs.longest_length_limit, 1)
        self._mfu_meter = MfuMeter(ModelFlops(10**9, 10**8, 0, {None: 10**5}), None, True, 1e15)

    def step(self) -> dict[str, float]:
        """Does what `loop.train` does with the tokens of one step, and returns its metrics."""
        prompts = [Prompt("a row", "a question", tokens, {}) for tokens in self._rows]
        request = RolloutRequest(prompts, _GROUP_SIZE, seed=(0,))
        self._sampler.submit(request)
        while (generated := self._sampler.poll(request).groups) is None:
            pass
        builder = BatchBuilder(self._inputs, TrainState())
        builder.add(self._scored(generated), generated)
        batch = builder.build()
        log = _PassLog()
        result = self._learner.observed_by(log).train(batch.groups, [], TrainState())
        definitions.sample_records(batch.groups, self._inputs.spec)
        self._learner.train_group.last_split.micro_batches = None  # So that the next step frees nothing of this one.
        return batch.metrics | result.metrics | {"tokens": batch.tokens, "mfu": self._mfu_meter.mfu(log.passes, 1)}

    def _scored(self, groups: list[Group]) -> list[Group]:
        if self._work.scores:
            return self._inputs.scorer.score(groups, at_least=1, seed=0, state=TrlTrainerState())
        return [
            replace(
                group, episodes=[replace(episode, reward=index % 2) for index, episode in enumerate(group.episodes)]
            )
            for group in groups
        ]


def measure() -> Iterator[Measurement]:
    with _local_ray() as folder:
        engine, rank = (ray.remote(_ScriptedWorker).options(num_cpus=0).remote() for _ in range(2))
        for work in _WORKLOADS:
            driver = _Driver(work, _inputs(work, folder), engine, rank)
            for _ in range(_WARM_UP_STEPS):
                driver.step()
            with garbage_collection.only_of_new_objects():
                times = [1e6 * _cpu_seconds(driver) / work.tokens for _ in range(_REPEATS)]
            max_microseconds = _MAX_MICROSECONDS if work.has_target else None
            yield Measurement(f"The driver's time for each of {work.name}", "µs", times, at_most=max_microseconds)
            size = _peak_bytes(driver) / work.tokens
            max_bytes = _MAX_BYTES if work.has_target else None
            yield Measurement(f"The driver's memory for each of {work.name}", "B", [size], at_most=max_bytes)
            if work.has_target:
                size = _store_bytes(driver, rank) / work.tokens
                yield Measurement(f"Ray's object store for each of {work.name}", "B", [size])


def _cpu_seconds(driver: _Driver) -> float:
    """Returns the time of a step in all of this process's threads, which include Ray's."""
    started = time.process_time()
    driver.step()
    return time.process_time() - started


def _peak_bytes(driver: _Driver) -> int:
    """Returns the most that Python and NumPy hold at once of what they allocate in a step."""
    gc.collect()
    tracemalloc.start()
    try:
        driver.step()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _store_bytes(driver: _Driver, rank: Handle[_ScriptedWorker]) -> int:
    """Returns what the object store holds while all ranks' calls are under way."""
    reading = remote(rank, _ScriptedWorker.wait_and_read_store, 5)
    driver.step()
    return result_of(reading)


@contextmanager
def _local_ray() -> Iterator[Path]:
    """Starts Ray as a local run does, and yields a folder for the run."""
    os.environ.update(TRAINER_ENVIRONMENT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_CHECKOUT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        spec = _spec(_WORKLOADS[0], Path(folder))
        job_config = TrainingJobConfig(
            name="bench", attempt=1, spec=spec, run_directory=folder, channel=folder, door=folder, local=True
        )
        with placement.connected(job_config, {}):
            yield Path(folder)


def _spec(work: _Work, folder: Path) -> TrainingSpec:
    return TrainingSpec.model_validate(
        {
            "model": {"name": MODEL},
            "data": {"train": {"path": str(folder / "rows.jsonl")}},
            "rewards": [{"name": "bench.work:alternating"}],
            "algorithm": {"groupSize": _GROUP_SIZE} | work.algorithm,
            "rollout": {"maxNewTokens": _COMPLETION_TOKENS},
            "training": {"batchSize": work.prompts, "maxTokensPerDevice": 16_384},
        }
    )


def _inputs(work: _Work, folder: Path) -> RunInputs:
    (folder / "rows.jsonl").write_text((json.dumps({"prompt": "a question"}) + "\n") * work.prompts)
    directory = RunDirectory(folder / "run")
    code = CodeSnapshot(_CHECKOUT)
    return check_run(
        _spec(work, folder), directory, code, lambda _: None, name="bench", uid=None, download_weights=False
    )
