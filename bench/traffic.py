"""Measures what a token costs the driver, through which all samples pass: the bytes that Ray carries, and CPU time."""

import pickle
import random
import time
from collections.abc import Iterator

from bench.measurement import Measurement
from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.training import Training
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.algorithms import training_batch
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.backends.protocol import BackendConfig, Packing
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.samples import Completion, Request, Sample

_PROMPTS = 64
_GROUP_SIZE = 16
_PROMPT_TOKENS = 512
_COMPLETION_TOKENS = 2048
_VOCABULARY = 150_000
_RANKS = 64


def measure() -> Iterator[Measurement]:
    rng = random.Random(0)
    algorithm = Algorithm()
    prompts = [rng.choices(range(_VOCABULARY), k=_PROMPT_TOKENS) for _ in range(_PROMPTS)]
    requests = pickle.dumps([Request(prompt, rng.getrandbits(56)) for prompt in prompts for _ in range(_GROUP_SIZE)])
    completions = pickle.dumps(
        [
            Completion(
                rng.choices(range(_VOCABULARY), k=_COMPLETION_TOKENS),
                [-rng.random() for _ in range(_COMPLETION_TOKENS)],
            )
            for _ in range(_PROMPTS * _GROUP_SIZE)
        ]
    )
    policy = TrainGroup(
        BackendConfig("", "bfloat16", True, Training(), packing=Packing.SHARED_PROMPTS), [], list(range(_RANKS))
    )
    algorithm_fns = AlgorithmFns.load(algorithm)
    seconds = []
    tokens = _PROMPTS * _GROUP_SIZE * _COMPLETION_TOKENS
    for _ in range(3):
        started = time.process_time()
        stream = iter(pickle.loads(completions))
        groups = [
            Group(
                Prompt("", "", prompt, {}),
                [Episode((Sample(prompt, next(stream)),), "", reward=rng.random()) for _ in range(_GROUP_SIZE)],
            )
            for prompt in prompts
        ]
        batch = training_batch.build_training_batch(
            groups, algorithm, algorithm_fns, LengthLimit(_COMPLETION_TOKENS), lambda *_: []
        )
        rank_bytes = sum(
            len(pickle.dumps(rank_samples))
            for rank_samples in policy.split(
                training_batch.with_loss_weights(batch.policy, algorithm_fns.aggregation, _COMPLETION_TOKENS)
            )
        )
        seconds.append(1e6 * (time.process_time() - started) / tokens)
    yield Measurement(
        "To and from the engines, for each reply token", "B", [(len(requests) + len(completions)) / tokens]
    )
    yield Measurement("To a rank, for each reply token", "B", [rank_bytes / tokens])
    yield Measurement("The driver's work, for each reply token", "µs", seconds)
