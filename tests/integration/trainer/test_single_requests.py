"""Requests that are submitted one by one, as a workflow's are, on real engines."""

import pytest

from nrl_trainer.actors.calls import gather
from nrl_trainer.samples import Request
from tests.support.trainer import probes
from tests.support.trainer.world import generate, pods


def generate_singly(router, requests):
    submissions = [router.submit([[request]]) for request in requests]
    router.flush()
    completions = []
    for submission in submissions:
        while (groups := router.take(submission)) is None:
            router.poll(submissions, seconds=0.02)
        completions.append(groups[0][0])
    return completions


@pytest.mark.slow
def test_each_gets_its_completion_also_when_its_engine_is_lost(world, model, tmp_path):
    trainer = world.trainer(model("llama"), rollout={"engine": "transformers"}, cluster={"rollout": pods(2)})
    requests = [Request([3, 4 + row], seed=row, group=row) for row in range(6)]
    with trainer.engines(tmp_path) as (router, weights):
        weights.update_engines(router.engines, version=0)
        expected = [completion for (completion,) in generate(router, [[request] for request in requests])]
        assert generate_singly(router, requests) == expected
        kept = [engine.__ray_call__.remote(lambda worker: worker.engine_loop._batches) for engine in router.engines]
        assert gather(kept) == [{}, {}]

        router.engines[0].__ray_call__.remote(probes.raise_in, "step")
        assert generate_singly(router, requests) == expected
        assert len(router.engines) == 1
        assert len(router.failures) == 1
