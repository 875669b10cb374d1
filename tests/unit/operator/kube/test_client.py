"""Lists, from a fake API server that pages as Kubernetes does."""

import asyncio
import json
import tracemalloc

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from nrl_operator.kube import client

COUNT = 1024
POD_BYTES = 100_000


async def pods(request):
    first = int(request.query.get("continue", 0))
    end = min(COUNT, first + int(request.query.get("limit", COUNT)))
    assert request.query["labelSelector"] == "a=b"
    items = [{"number": number, "env": "x" * POD_BYTES} for number in range(first, end)]
    return web.json_response({"items": items, "metadata": {"continue": str(end)} if end < COUNT else {}})


@pytest.mark.integration
def test_a_long_list_comes_complete_and_is_never_in_memory_at_once(tmp_path, monkeypatch):
    async def scenario():
        app = web.Application()
        app.router.add_get(client.PODS.path("ns"), pods)
        async with aiohttp.ClientSession() as session, TestServer(app) as server:
            config = {
                "clusters": [{"name": "fake", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
                "contexts": [{"name": "fake", "context": {"cluster": "fake"}}],
                "current-context": "fake",
            }
            (tmp_path / "config").write_text(json.dumps(config))
            listing = client.KubeClient(session).items(client.PODS, "ns", labelSelector="a=b")
            return [pod["number"] async for pod in listing]

    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr("kubernetes.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "config"))
    tracemalloc.start()
    try:
        assert asyncio.run(scenario()) == list(range(COUNT))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < COUNT * POD_BYTES  # The fake server's memory counts too. One list would take four times this.
