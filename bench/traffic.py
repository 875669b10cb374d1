"""What a token costs the driver, through which all samples pass: the bytes that Ray carries, and its own work."""

import pickle
import random
import time
from collections.abc import Iterator

from bench.figures import Figure
from nrl_api.algorithm import Algorithm
from nrl_api.experiment import Training
from nrl_trainer.algorithms import lessons
from nrl_trainer.algorithms.parts import Parts
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.experience import Episode, Group, Limit, Prompt
from nrl_trainer.policy import Policy
from nrl_trainer.samples import Reply, Request, Sample

_PROMPTS, _SAMPLES, _PROMPT, _REPLY, _VOCABULARY, _RANKS = 64, 16, 512, 2048, 150_000, 64


def measure() -> Iterator[Figure]:
    chance, algorithm = random.Random(0), Algorithm()
    prompts = [chance.choices(range(_VOCABULARY), k=_PROMPT) for _ in range(_PROMPTS)]
    requests = pickle.dumps([Request(prompt, chance.getrandbits(56)) for prompt in prompts for _ in range(_SAMPLES)])
    replies = pickle.dumps(
        [
            Reply(chance.choices(range(_VOCABULARY), k=_REPLY), [-chance.random() for _ in range(_REPLY)])
            for _ in range(_PROMPTS * _SAMPLES)
        ]
    )
    policy = Policy(BackendConfig("", "bfloat16", True, Training(), shares_prompts=True), [], list(range(_RANKS)))
    parts, seconds, tokens = Parts.load(algorithm), [], _PROMPTS * _SAMPLES * _REPLY
    for _ in range(3):
        started, stream = time.process_time(), iter(pickle.loads(replies))
        groups = [
            Group(
                Prompt("", "", prompt, {}),
                [Episode((Sample(prompt, next(stream)),), "", reward=chance.random()) for _ in range(_SAMPLES)],
            )
            for prompt in prompts
        ]
        course = lessons.course(groups, algorithm, parts, Limit(_REPLY), lambda *_: [])
        packs = sum(
            len(pickle.dumps(share))
            for share in policy.split(lessons.weighed(course.policy, parts.aggregation, _REPLY))
        )
        seconds.append(1e6 * (time.process_time() - started) / tokens)
    yield Figure("To and from the engines, for each reply token", "B", [(len(requests) + len(replies)) / tokens])
    yield Figure("To a rank, for each reply token", "B", [packs / tokens])
    yield Figure("The driver's work, for each reply token", "µs", seconds)
