"""Requests outside any batch, on real engines."""

import pytest

from nrl_trainer.actors.calls import gather
from nrl_trainer.samples import Request
from tests.support.trainer import probes
from tests.support.trainer.world import pods


def received(rollouts, requests):
    keys = list(map(rollouts.send, requests))
    replies = {}
    rollouts.flush()
    while len(replies) < len(keys):
        replies |= rollouts.receive()
    return [replies[key] for key in keys]


@pytest.mark.slow
def test_each_gets_its_reply_also_when_its_engine_is_lost(world, model, tmp_path):
    trainer = world.trainer(model("llama"), rollout={"engine": "transformers"}, cluster={"rollout": pods(2)})
    requests = [Request([3, 4 + row], seed=row, group=row) for row in range(6)]
    with trainer.engines(tmp_path) as (rollouts, weights):
        weights.to_engines(rollouts.replicas, version=0)
        rollouts.submit(0, [[request] for request in requests])
        expected = [reply for (reply,) in rollouts.collect(0)]
        assert received(rollouts, requests) == expected
        kept = [each.__ray_call__.remote(lambda replica: replica._background._singles) for each in rollouts.replicas]
        assert gather(kept) == [{}, {}]

        rollouts.replicas[0].__ray_call__.remote(probes.raise_in, "step")
        assert received(rollouts, requests) == expected
        assert (len(rollouts.replicas), len(rollouts.failures)) == (1, 1)
