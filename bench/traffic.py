"""What a token costs the driver, through which all samples pass: the bytes that Ray carries, and its own work."""

import pickle
import random
import time
from collections.abc import Iterator

from bench.figures import Figure
from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.training import Training
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.algorithms import training_batch
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.samples import Completion, Request, Sample

_PROMPTS = 64
_SAMPLES = 16
_PROMPT = 512
_REPLY = 2048
_VOCABULARY = 150_000
_RANKS = 64


def measure() -> Iterator[Figure]:
    chance = random.Random(0)
    algorithm = Algorithm()
    prompts = [chance.choices(range(_VOCABULARY), k=_PROMPT) for _ in range(_PROMPTS)]
    requests = pickle.dumps([Request(prompt, chance.getrandbits(56)) for prompt in prompts for _ in range(_SAMPLES)])
    replies = pickle.dumps(
        [
            Completion(chance.choices(range(_VOCABULARY), k=_REPLY), [-chance.random() for _ in range(_REPLY)])
            for _ in range(_PROMPTS * _SAMPLES)
        ]
    )
    policy = TrainGroup(BackendConfig("", "bfloat16", True, Training(), shares_prompts=True), [], list(range(_RANKS)))
    parts = AlgorithmFns.load(algorithm)
    seconds = []
    tokens = _PROMPTS * _SAMPLES * _REPLY
    for _ in range(3):
        started = time.process_time()
        stream = iter(pickle.loads(replies))
        groups = [
            Group(
                Prompt("", "", prompt, {}),
                [Episode((Sample(prompt, next(stream)),), "", reward=chance.random()) for _ in range(_SAMPLES)],
            )
            for prompt in prompts
        ]
        course = training_batch.build_training_batch(groups, algorithm, parts, LengthLimit(_REPLY), lambda *_: [])
        packs = sum(
            len(pickle.dumps(share))
            for share in policy.split(training_batch.with_loss_weights(course.policy, parts.aggregation, _REPLY))
        )
        seconds.append(1e6 * (time.process_time() - started) / tokens)
    yield Figure("To and from the engines, for each reply token", "B", [(len(requests) + len(replies)) / tokens])
    yield Figure("To a rank, for each reply token", "B", [packs / tokens])
    yield Figure("The driver's work, for each reply token", "µs", seconds)
