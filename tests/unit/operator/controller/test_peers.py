"""The reconciler with several runs in its cache. The API server is a stand-in that answers slowly."""

import asyncio
from itertools import count
from unittest import mock

from nrl_operator.controller.cache import Cache
from nrl_operator.controller.head_client import HeadClients
from nrl_operator.controller.long_polls import LongPolls
from nrl_operator.controller.peers import peers_of
from nrl_operator.controller.reconciler import Reconciler
from nrl_operator.controller.tokens import Tokens
from nrl_operator.kube.client import RUNS, KubeClient
from nrl_operator.kube.work_queue import ConcurrencyLimit
from nrl_operator.manifests.inputs import Site
from tests.support.common import manifest

VERSIONS = count(1)


def store(cache, name, namespace="ns", sweep=None, status=None, **changes):
    run = manifest(name, **changes) | ({"status": status} if status else {})
    run["metadata"] |= {"namespace": namespace, "uid": f"uid-{name}", "generation": 1, "creationTimestamp": "same"}
    run["metadata"] |= {"resourceVersion": str(next(VERSIONS)), "labels": {"nrl.dev/sweep": sweep} if sweep else {}}
    if sweep:
        run["spec"]["sweep"] = {"maxRunning": 1}
    cache.on_run_event(run)
    return run


def from_run(name):
    return {"model": {"name": None, "fromRun": {"name": name}}}


def peer_names(run, cache):
    return sorted(peer.name for peer in peers_of(run, cache))


def test_a_runs_peers_are_its_chain_of_sources_its_sweep_and_those_that_await_it():
    cache = Cache()
    base = store(cache, "base", status={"phase": "Succeeded"}, ttlSecondsAfterFinished=0)
    store(cache, "sft", **from_run("base"))
    store(cache, "has-found-it", status={"sourceDirectory": "/d"}, **from_run("base"))
    store(cache, "elsewhere", namespace="other", sweep="lr", **from_run("base"))
    store(cache, "sibling", sweep="lr")
    grpo = store(cache, "grpo", sweep="lr", **from_run("sft"))
    assert peer_names(grpo, cache) == ["base", "sft", "sibling"]
    assert peer_names(base, cache) == ["sft"]
    assert peer_names(store(cache, "alone"), cache) == []


def test_a_run_that_arrives_while_another_takes_the_last_place_waits():
    """By its name the newcomer would go first, and the other's status is not written yet."""
    cache = Cache()
    kube = mock.AsyncMock(KubeClient)
    kube.get.side_effect = lambda resource, *key: cache[key].run if resource == RUNS else None
    is_writing = asyncio.Event()

    async def replace_status(run, status):
        is_writing.set()
        await asyncio.sleep(0.05)
        return run | {"status": status}

    kube.replace_status.side_effect = replace_status
    limit = ConcurrencyLimit(2)
    long_polls = mock.Mock(LongPolls, load_factor=lambda: 1)
    reconciler = Reconciler(kube, cache, Site(), HeadClients(None, Tokens(b"key")), long_polls, limit)

    async def launch(name):
        store(cache, name, sweep="lr")
        async with limit.acquired():
            await reconciler.reconcile(("ns", name))

    async def scenario():
        first = asyncio.create_task(launch("second-by-name"))
        await is_writing.wait()
        await asyncio.gather(first, launch("first-by-name"))

    asyncio.run(scenario())
    assert [run["status"]["phase"] for run in cache.runs()] == ["Pending", "Queued"]
