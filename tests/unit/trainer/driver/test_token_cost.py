"""What the tokens of a step cost the driver. `BENCH=traffic` measures the same with Ray, and the time too."""

import gc
import pickle
import tracemalloc
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import ray

from nrl_trainer import arrays
from nrl_trainer.actors.calls import PlainData
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.algorithms.objectives import SftObjective, TrainingSample
from nrl_trainer.algorithms.registry import AlgorithmFn, AlgorithmFns
from nrl_trainer.algorithms.training_batch import build_training_batch
from nrl_trainer.backends.protocol import BackendConfig, Packing, RankMetrics
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver import garbage_collection
from nrl_trainer.driver.learner import Learner
from nrl_trainer.experience import Episode, Group, LengthLimit, Prompt
from nrl_trainer.metrics import definitions
from nrl_trainer.samples import Completion, Sample
from tests.support.common import spec

PROMPTS = 8
GROUP_SIZE = 16
LENGTH = 2048
TOKENS = PROMPTS * GROUP_SIZE * LENGTH


def logprobs(length=LENGTH):
    return arrays.floats(-np.random.default_rng(0).random(length, np.float32))


@dataclass(eq=False)
class Ref:
    result: object


class Ranks:
    """Stands in for Ray and for all train workers. It counts the bytes that Ray would be given."""

    def __init__(self, monkeypatch):
        self.sent_bytes = 0
        self.train_step = SimpleNamespace(remote=self._train_step)
        self.compute_logprobs = SimpleNamespace(remote=self._compute_logprobs)
        monkeypatch.setattr(ray, "wait", lambda refs, **_: (refs, []))
        monkeypatch.setattr(ray, "get", lambda refs: [ref.result for ref in refs])
        monkeypatch.setattr(ray, "put", self._put)

    def group(self, training, dp_ranks):
        config = BackendConfig("", "bfloat16", False, training, packing=Packing.SHARED_PROMPTS)
        return TrainGroup(config, [self] * len(dp_ranks), dp_ranks)

    def _put(self, value):
        buffers = []
        self.sent_bytes += len(pickle.dumps(value, protocol=5, buffer_callback=buffers.append))
        self.sent_bytes += sum(buffer.raw().nbytes for buffer in buffers)
        return "a reference"

    def _train_step(self, micro_batches, *_):
        self._put(micro_batches)
        return Ref(RankMetrics(grad_norm=1.0))

    def _compute_logprobs(self, micro_batches, _role):
        return Ref([[logprobs() for _ in micro_batch] for micro_batch in micro_batches])


def scored_groups(answer):
    """Returns the groups of a step, given what an engine sends for one completion."""
    groups = []
    for row in range(PROMPTS):
        prompt = Prompt("a row", "a question", [1000 + row] * 512, {})
        samples = [Sample(prompt.tokens, pickle.loads(answer)) for _ in range(GROUP_SIZE)]
        groups.append(Group(prompt, [Episode((sample,), "", reward=index % 2) for index, sample in enumerate(samples)]))
    return groups


@pytest.mark.parametrize(
    ("algorithm", "loss_mask", "max_bytes"),
    [({}, None, 10), ({}, [True, False] * (LENGTH // 2), 11), ({"kl": {"coefficient": 0.1}}, None, 14)],
    ids=["one turn", "several turns", "a KL loss"],
)
def test_the_bytes_for_each_token_in_the_driver_and_to_the_ranks(monkeypatch, algorithm, loss_mask, max_bytes):
    run = spec(algorithm={"groupSize": GROUP_SIZE} | algorithm)
    ranks = Ranks(monkeypatch)
    train_group = ranks.group(run.training, list(range(8)))
    learner = Learner(run, AlgorithmFns.load(run.algorithm), train_group, LengthLimit(LENGTH), 1)
    answer = pickle.dumps(Completion(list(range(1000, 1000 + LENGTH)), list(logprobs()), loss_mask=loss_mask))
    tracemalloc.start()
    try:
        groups = scored_groups(answer)
        definitions.group_metrics(groups, run)
        learner.train(groups, [], TrainState())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 8 < peak_bytes / TOKENS < max_bytes
    assert 8 < ranks.sent_bytes / TOKENS < max_bytes


def test_the_workers_of_one_data_parallel_rank_share_one_copy_of_its_samples(monkeypatch):
    ranks = Ranks(monkeypatch)
    samples = [TrainingSample(Sample([1], Completion([index] * LENGTH, logprobs()))) for index in range(8)]
    ranks.group(spec().training, [0, 0, 0, 0, 1, 1, 1, 1]).train_step(samples, SftObjective(), 1e-6)
    assert 8 < ranks.sent_bytes / (8 * LENGTH) < 9


def test_plain_data_arrives_as_a_tuple_through_rays_pickler():
    micro_batches = [[TrainingSample(Sample([1], Completion([2, 3], [-0.5, -0.1])), advantages=1.0)], []]
    assert pickle.loads(ray.cloudpickle.dumps(PlainData(micro_batches))) == tuple(micro_batches)


def test_a_users_advantage_function_gets_lists_and_may_return_one_number_or_one_for_each_token():
    seen = {}

    def advantage(**arguments):
        seen.update(arguments)
        return [[2, [0.1, 0.2, 0.3]]]

    algorithm = spec(algorithm={"name": "ppo", "kl": {"coefficient": 0}}).algorithm
    fns = replace(AlgorithmFns.load(algorithm), advantage=AlgorithmFn("mine", advantage))
    one, two = (Sample([0], Completion([1] * length, [-1.0] * length)) for length in (1, 2))
    group = Group(Prompt("", "", [0], {}), [Episode((two,), "", reward=0.1), Episode((one, two), "", reward=1)])

    def values(samples, _role):
        return [arrays.floats([0.5] * sample.completion.num_loss_tokens) for sample in samples]

    batch = build_training_batch([group], algorithm, fns, LengthLimit(4), values)
    # Unlike ==, repr tells a list from an array.
    assert repr(seen["rewards"]) == "[[0.1, 1.0]]"
    assert repr(seen["token_rewards"]) == "[[[0.0, 0.1], [0.0, 0.0, 1.0]]]"
    assert repr(seen["values"]) == "[[[0.5, 0.5], [0.5, 0.5, 0.5]]]"
    samples = [sample for episode in batch.policy for sample in episode]
    assert [sample.advantages for sample in samples] == [2.0, [0.1], [0.2, 0.3]]
    assert samples[0].token_advantages == [2.0, 2.0]
    assert batch.mean_advantages == pytest.approx([2, 0.2])


def test_collections_pass_over_what_existed_before_the_steps():
    old = [[]]
    with garbage_collection.only_of_new_objects():
        new = [[]]
        tracked = set(map(id, gc.get_objects()))
    assert id(new) in tracked
    assert id(old) not in tracked
    assert id(old) in map(id, gc.get_objects())
