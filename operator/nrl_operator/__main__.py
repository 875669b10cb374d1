"""`python -m nrl_operator`. The chart passes its settings as JSON in NRL_SETTINGS."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Literal

import aiohttp
from aiohttp import web
from prometheus_client import REGISTRY
from pydantic import Field

from nrl_api.schema.base import Strict
from nrl_operator import logs, metrics
from nrl_operator.controller.cache import Cache
from nrl_operator.controller.executor import Executor
from nrl_operator.controller.head_listeners import Listeners
from nrl_operator.controller.reconciler import Reconciler
from nrl_operator.controller.tokens import Tokens
from nrl_operator.controller.warning_events import Warnings
from nrl_operator.controller.watches import watch
from nrl_operator.kube.client import ApiError, KubeClient
from nrl_operator.kube.leader_election import Lease
from nrl_operator.kube.work_queue import Key, Slots, WorkQueue
from nrl_operator.manifests.inputs import Site
from nrl_operator.manifests.network import POD_IP_VARIABLE

log = logging.getLogger("nrl_operator")


class Settings(Strict):
    namespace: str
    key_secret: str
    lease: str | None = None  # A single replica needs none, and so starts sooner.
    port: int
    watch_namespaces: list[str] = Field(default_factory=list)
    log_level: Literal["DEBUG", "INFO", "WARNING"] = "INFO"
    site: Site = Field(default_factory=Site)


def _application(ready: asyncio.Event) -> web.Application:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def working(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready.is_set() else web.Response(status=503, text="starting")

    async def figures(_: web.Request) -> web.Response:
        return metrics.page(REGISTRY)

    application = web.Application()
    application.add_routes([web.get("/healthz", alive), web.get("/readyz", working), web.get("/metrics", figures)])
    return application


async def _operate(settings: Settings) -> None:
    ready = asyncio.Event()
    stop = asyncio.Event()
    server = web.AppRunner(_application(ready), access_log=None)
    await server.setup()
    await web.TCPSite(server, port=settings.port).start()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60)) as session:
        kube = KubeClient(session)
        executor = Executor(kube, session, await Tokens.load(kube, settings.namespace, settings.key_secret))
        if not settings.lease:
            await _lead(settings, executor, None, ready, stop)
            return
        lease = Lease(kube, settings.namespace, settings.lease, socket.gethostname())
        keeping = _then_stop(lease.keep(), "Another replica has taken the Lease", stop)
        ready.set()  # To stand by is this replica's work.
        waits = [asyncio.create_task(each) for each in (lease.taken(), stop.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        try:
            if not stop.is_set():
                await _lead(settings, executor, lease, ready, stop)
        finally:
            keeping.cancel()
            await lease.release()


async def _lead(
    settings: Settings, executor: Executor, lease: Lease | None, ready: asyncio.Event, stop: asyncio.Event
) -> None:
    cache = Cache()
    slots = Slots()
    site = settings.site.for_kubernetes(await executor.kube.version())
    site = site.model_copy(update={"ipv6": ":" in os.environ.get(POD_IP_VARIABLE, "")})

    async def reconcile(key: Key) -> float | None:
        return 1 if stop.is_set() or (lease and not lease.held) else await reconciler(key)

    queue = WorkQueue(reconcile, slots)
    listeners = Listeners(queue.add, queue.crowding)
    reconciler = Reconciler(executor.kube, cache, executor, site, slots, listeners, Warnings(executor.kube))
    log.info("This replica acts")
    REGISTRY.register(metrics.Runs(cache.runs))
    metrics.LEADER.set_function(lambda: not lease or lease.held)
    # kopf picks the kinds to watch as it starts. Until then, each run says what is missing.
    installed = await executor.kube.serves_ray_clusters()
    waiting = None if installed else _then_stop(_kuberay(executor.kube), "KubeRay has been installed", stop)
    await watch(cache, queue, settings.watch_namespaces, ready, stop)
    if waiting:
        waiting.cancel()


async def _kuberay(kube: KubeClient) -> None:
    log.error("This cluster has no RayCluster resource, so no run can start; install KubeRay")
    while True:
        await asyncio.sleep(5)
        with suppress(ApiError, aiohttp.ClientError, TimeoutError):
            if await kube.serves_ray_clusters():
                return


def _then_stop(work: Coroutine[Any, Any, None], news: str, stop: asyncio.Event) -> asyncio.Task[None]:
    """The kubelet starts the process again."""

    async def run() -> None:
        try:
            await work
            log.warning("%s; restarting", news)
        finally:
            stop.set()

    return asyncio.create_task(run())


def main() -> None:
    settings = Settings.model_validate_json(os.environ["NRL_SETTINGS"])
    logs.configure(settings.log_level, settings.site.log_format)
    logging.getLogger("kopf").setLevel(logging.WARNING)  # It reports every event that it hands over.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (most, most)
    )  # Each live run takes three, and containerd 2 allows 1,024.
    gc.freeze()
    gc.set_threshold(50_000)  # By default, every few objects from the API server would start a collection.
    asyncio.run(_operate(settings))


if __name__ == "__main__":
    main()
