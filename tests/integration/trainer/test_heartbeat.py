"""Ranks report each micro-batch, and give up a pass together."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from unittest.mock import Mock

import pytest
import torch

from nrl_trainer.actors.calls import gather
from nrl_trainer.actors.heartbeat import HeartbeatClient, HeartbeatServer
from nrl_trainer.actors.train_group import ModelPass
from nrl_trainer.algorithms import losses
from nrl_trainer.algorithms.registry import AlgorithmFn
from nrl_trainer.backends.protocol import CheckpointContents, PassAborted
from nrl_trainer.debugging import CLOCK
from nrl_trainer.driver.pass_supervisor import PassSupervisor
from tests.support.trainer import probes
from tests.support.trainer.batches import groups, samples
from tests.support.trainer.world import label


@pytest.fixture
def server():
    server = HeartbeatServer("127.0.0.1")
    server.reset()
    return server


def test_a_rank_that_lags_begins_all_that_the_foremost_began_and_no_more(server):
    first_stage = HeartbeatClient(server.address)
    last_stage = HeartbeatClient(server.address)
    assert [first_stage.proceed() for _ in range(3)] == [True] * 3
    assert last_stage.proceed()
    assert server.begun() == 3
    server.close()
    assert [last_stage.proceed() for _ in range(4)] == [True, True, False, False]
    assert not first_stage.proceed()

    server.reset()
    last_stage.reset()
    assert last_stage.proceed()
    assert server.begun() == 1


def test_ranks_that_race_with_the_driver_stop_before_the_same_micro_batch(server):
    def micro_batches_begun(client):
        client.reset()
        return sum(iter(client.proceed, False))

    clients = [HeartbeatClient(server.address) for _ in range(4)]
    with ThreadPoolExecutor(len(clients)) as threads:
        for _ in range(20):
            server.reset()
            counts = threads.map(micro_batches_begun, clients)
            while server.begun() < 10:
                time.sleep(0.001)
            server.close()
            assert list(counts) == [server.begun()] * len(clients)


@pytest.mark.parametrize(
    ("stopped_ago", "seconds_left", "updated", "has_checkpoint", "abandons"),
    [
        (None, 10**6, False, False, False),
        (0, 140, False, False, False),
        (0, 160, False, False, True),
        (100, 60, False, False, True),
        (0, 160, True, True, True),
        (0, 140, True, True, False),
        (10**3, 10**6, True, False, False),
    ],
)
def test_a_stop_gives_up_what_would_end_late_unless_that_loses_a_step(
    stopped_ago, seconds_left, updated, has_checkpoint, abandons
):
    watch = Mock(stop_time=None if stopped_ago is None else CLOCK.now() - stopped_ago)
    supervisor = PassSupervisor(watch, seconds_after_stop=150, has_checkpoint=has_checkpoint)
    supervisor.on_pass_end(ModelPass("critic", [[]], updated=updated, seconds=1))
    assert supervisor.should_abort(seconds_left) == abandons


@dataclass
class Impatient:
    """Gives a pass up once it has seen the ranks advance twice."""

    advances: int = 0
    passes: list = field(default_factory=list)

    def on_wait(self):
        """Does nothing."""

    def on_micro_batch(self):
        self.advances += 1

    def on_pass_end(self, finished):
        self.passes.append(finished)

    def should_abort(self, seconds_left):
        return self.advances >= 2


def slow_loss(logprobs, advantages):
    time.sleep(0.4)
    return losses.reinforce(logprobs, advantages)


@pytest.mark.parity
@pytest.mark.parametrize(
    ("backend", "layout"),
    [("fsdp", {}), ("megatron", {"pipeline": 2}), pytest.param("megatron", {}, marks=pytest.mark.slow)],
    ids=label,
)
def test_two_ranks_give_up_an_update_and_go_on_as_if_it_had_not_begun(world, model, server, tmp_path, backend, layout):
    def build():
        return world.trainer(model("qwen3"), 2, backend, layout, training={"maxTokensPerDevice": 1})

    def state(trainer):
        return [trainer.whole(part) for part in ("weight", "exp_avg", "exp_avg_sq")]

    training_samples = samples(groups())
    trainer = build()
    trainer.learn(training_samples)
    after_one = state(trainer)
    trainer.learn(training_samples)
    after_two = state(trainer)

    trainer.each(probes.forget_backend)
    gather(rank.start.remote(trainer.train_group.config, 2**20, server.address) for rank in trainer.train_group.workers)
    trainer.train_group = replace(trainer.train_group, heartbeat=server)
    trainer.learn(training_samples)
    assert server.begun() == len(trainer.train_group.split(training_samples)[0])

    impatient = Impatient()
    many = training_samples * 4
    slowly = replace(trainer.learner.policy_gradient_objective(), loss=AlgorithmFn("slow", slow_loss))
    with pytest.raises(PassAborted):
        replace(trainer.train_group, observer=impatient).train_step(many, slowly, 1e-3)
    assert 2 <= server.begun() < len(trainer.train_group.split(many)[0])
    assert impatient.passes == []
    torch.testing.assert_close(state(trainer), after_one, rtol=0, atol=0)
    trainer.save(tmp_path, CheckpointContents(updates=1))
    trainer.learn(training_samples)
    torch.testing.assert_close(state(trainer), after_two, rtol=0, atol=0)
