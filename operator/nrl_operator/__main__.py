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
from nrl_operator.controller.head_client import HeadClients
from nrl_operator.controller.long_polls import LongPolls
from nrl_operator.controller.reconciler import Reconciler
from nrl_operator.controller.tokens import Tokens
from nrl_operator.controller.watches import watch
from nrl_operator.kube.client import ApiError, KubeClient
from nrl_operator.kube.leader_election import Lease
from nrl_operator.kube.work_queue import ConcurrencyLimit, Key, WorkQueue
from nrl_operator.manifests.inputs import Site
from nrl_operator.manifests.network import POD_IP_VARIABLE

log = logging.getLogger("nrl_operator")


class Settings(Strict):
    """The operator's settings, as the chart writes them."""

    namespace: str
    key_secret: str
    lease: str | None = None  # A single replica needs none, and so starts sooner.
    port: int
    watch_namespaces: list[str] = Field(default_factory=list)
    log_level: Literal["DEBUG", "INFO", "WARNING"] = "INFO"
    site: Site = Field(default_factory=Site)


async def _serve_probes_and_metrics(port: int, ready: asyncio.Event) -> None:
    async def liveness(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready.is_set() else web.Response(status=503, text="starting")

    async def scrape(_: web.Request) -> web.Response:
        return metrics.scrape_response(REGISTRY)

    application = web.Application()
    application.add_routes([web.get("/healthz", liveness), web.get("/readyz", readiness), web.get("/metrics", scrape)])
    server = web.AppRunner(application, access_log=None)
    await server.setup()
    await web.TCPSite(server, port=port).start()


async def _operate(settings: Settings) -> None:
    """Stands by until this replica is the leader, and then leads until it is told to stop."""
    ready = asyncio.Event()
    stop = asyncio.Event()
    await _serve_probes_and_metrics(settings.port, ready)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60)) as session:
        kube = KubeClient(session)
        heads = HeadClients(session, await Tokens.load(kube, settings.namespace, settings.key_secret))
        if not settings.lease:
            await _lead(settings, kube, heads, None, ready, stop)
            return

        lease = Lease(kube, settings.namespace, settings.lease, socket.gethostname())
        lease_keeper = _restart_after(lease.keep(), "Another replica has taken the Lease", stop)
        ready.set()  # To stand by is this replica's work.
        waits = [asyncio.create_task(lease.wait_until_acquired()), asyncio.create_task(stop.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        try:
            if not stop.is_set():
                await _lead(settings, kube, heads, lease, ready, stop)
        finally:
            lease_keeper.cancel()
            await lease.release()


async def _lead(
    settings: Settings,
    kube: KubeClient,
    heads: HeadClients,
    lease: Lease | None,
    ready: asyncio.Event,
    stop: asyncio.Event,
) -> None:
    """Watches and reconciles runs until `stop` is set."""
    site = settings.site.for_kubernetes(await kube.version())
    site = site.model_copy(update={"ipv6": ":" in os.environ.get(POD_IP_VARIABLE, "")})

    async def reconcile_if_leader(key: Key) -> float | None:
        if stop.is_set() or (lease and not lease.held):
            return 1
        return await reconciler.reconcile(key)

    cache = Cache()
    limit = ConcurrencyLimit()
    queue = WorkQueue(reconcile_if_leader, limit)
    reconciler = Reconciler(kube, cache, site, heads, LongPolls(queue.add, queue.load_factor), limit)
    log.info("This replica acts")
    REGISTRY.register(metrics.RunsCollector(cache.runs))
    metrics.LEADER.set_function(lambda: not lease or lease.held)

    # kopf picks the kinds to watch as it starts, so KubeRay's arrival needs a restart. Until then, each run says what
    # is missing.
    kuberay_waiter = None
    if not await kube.serves_ray_clusters():
        kuberay_waiter = _restart_after(_wait_for_kuberay(kube), "KubeRay has been installed", stop)
    await watch(cache, queue, settings.watch_namespaces, ready, stop)
    if kuberay_waiter:
        kuberay_waiter.cancel()


async def _wait_for_kuberay(kube: KubeClient) -> None:
    log.error("This cluster has no RayCluster resource, so no run can start; install KubeRay")
    while True:
        await asyncio.sleep(5)
        with suppress(ApiError, aiohttp.ClientError, TimeoutError):
            if await kube.serves_ray_clusters():
                return


def _restart_after(work: Coroutine[Any, Any, None], reason: str, stop: asyncio.Event) -> asyncio.Task[None]:
    """Runs `work` in the background, and stops the process when it ends. The kubelet starts the process again."""

    async def run() -> None:
        try:
            await work
            log.warning("%s; restarting", reason)
        finally:
            stop.set()

    return asyncio.create_task(run())


def main() -> None:
    settings = Settings.model_validate_json(os.environ["NRL_SETTINGS"])
    logs.configure(settings.log_level, settings.site.log_format)
    logging.getLogger("kopf").setLevel(logging.WARNING)  # It reports every event that it hands over.
    # Each live run takes three file descriptors, and containerd 2 allows 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    gc.freeze()
    gc.set_threshold(50_000)  # By default, every few objects from the API server would start a collection.
    asyncio.run(_operate(settings))


if __name__ == "__main__":
    main()
