"""`python -m nrl_operator`. The chart passes its settings as JSON in NRL_SETTINGS."""

import asyncio
import logging
import os
from typing import Literal

import aiohttp
from aiohttp import web
from prometheus_client import REGISTRY
from pydantic import Field

from nrl_api.base import Strict
from nrl_api.status import Phase
from nrl_operator import metrics
from nrl_operator.cache import Cache
from nrl_operator.executor import Executor
from nrl_operator.kube import Kube
from nrl_operator.manifests.inputs import Site
from nrl_operator.reconciler import Reconciler
from nrl_operator.tokens import Tokens
from nrl_operator.watches import watch
from nrl_operator.work_queue import WorkQueue


class Settings(Strict):
    namespace: str
    key_secret: str
    port: int
    watch_namespaces: list[str] = Field(default_factory=list)
    log_level: Literal["DEBUG", "INFO", "WARNING"] = "INFO"
    site: Site = Field(default_factory=Site)


def _application(cache: Cache, ready: asyncio.Event) -> web.Application:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def watching(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready.is_set() else web.Response(status=503, text="starting")

    async def figures(_: web.Request) -> web.Response:
        counts = cache.phases()
        for phase in Phase:
            metrics.RUNS.labels(phase).set(counts[phase])
        return metrics.page(REGISTRY)

    application = web.Application()
    application.add_routes([web.get("/healthz", alive), web.get("/readyz", watching), web.get("/metrics", figures)])
    return application


async def _operate(settings: Settings) -> None:
    cache, ready = Cache(), asyncio.Event()
    server = web.AppRunner(_application(cache, ready), access_log=None)
    await server.setup()
    await web.TCPSite(server, port=settings.port).start()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        kube = Kube(session)
        tokens = await Tokens.load(kube, settings.namespace, settings.key_secret)
        # kopf picks the kinds to watch as it starts, so it must not start before KubeRay's is there.
        while not await kube.serves_ray_clusters():
            logging.getLogger("nrl_operator").error("This cluster has no RayCluster resource; install KubeRay")
            await asyncio.sleep(10)
        queue = WorkQueue(Reconciler(kube, cache, Executor(kube, session, tokens, settings.site)))
        await watch(cache, queue, settings.watch_namespaces, ready)


def main() -> None:
    settings = Settings.model_validate_json(os.environ["NRL_SETTINGS"])
    logging.basicConfig(level=settings.log_level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)  # It reports every event that it hands over.
    asyncio.run(_operate(settings))


if __name__ == "__main__":
    main()
