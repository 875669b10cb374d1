"""kopf keeps the watches alive. Its handlers only fill the cache and ask for a reconcile, and write nothing."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_operator.controller.cache import Cache
from nrl_operator.kube.work_queue import Key, WorkQueue

_TOKEN_LIFETIME = timedelta(minutes=10)


class ListDebouncer:
    """Holds reconciles back while lists come in. A run whose pods are not in the cache yet would need a live read."""

    def __init__(self, enqueue: Callable[[Key], None], quiet_seconds: float = 1) -> None:
        self._enqueue = enqueue
        self._quiet_seconds = quiet_seconds
        self._keys: set[Key] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, key: Key | None) -> None:
        if key:
            self._keys.add(key)
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(self._quiet_seconds, self._release)

    def _release(self) -> None:
        while self._keys:
            self._enqueue(self._keys.pop())


class _NoDiffs(kopf.DiffBaseStorage):
    """Keeps kopf from copying each object of each event, which it does for change handlers that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.queueing.idle_timeout = 0.5  # For so long it holds on to an object's last event.
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It would need the right to watch all namespaces and CRDs.
    # A connection that died silently is given up after a few minutes.
    settings.watching.server_timeout = 240
    settings.watching.client_timeout = 300
    settings.watching.connect_timeout = 30
    settings.watching.chunk_size = 100  # A thousand RayClusters in one list would double the memory.
    settings.watching.label_selectors["ray.io", "rayclusters"] = names.RUN_LABEL
    settings.watching.label_selectors["", "pods"] = names.RUN_LABEL
    return settings


async def watch(
    cache: Cache, queue: WorkQueue, namespaces: list[str], ready: asyncio.Event, stop: asyncio.Event
) -> None:
    """Watches runs, clusters, pods and nodes. Returns on SIGTERM or `stop`, and raises if a watch fails for good."""
    registry = kopf.OperatorRegistry()
    debouncer = ListDebouncer(queue.add)

    def enqueue(key: Key | None, event: Any) -> None:
        if event["type"]:
            queue.add(key)
        else:  # kopf gives the objects of a list no event type.
            debouncer.add(key)

    def forward(group: str, version: str, plural: str, on_event: Callable[[Json, bool], Key | None]) -> None:
        @kopf.on.event(group, version, plural, id=plural, registry=registry)
        async def handle(event: Any, **_: Any) -> None:
            key = on_event(event["object"], event["type"] == "DELETED")
            enqueue(key, event)

    forward(names.GROUP, names.VERSION, names.PLURAL, cache.on_run_event)
    forward("ray.io", "v1", "rayclusters", cache.on_cluster_event)
    forward("", "v1", "pods", cache.on_pod_event)

    @kopf.on.event("", "v1", "nodes", id="nodes", registry=registry)
    async def handle_node(event: Any, **_: Any) -> None:
        for key in cache.on_node_event(event["object"], datetime.now(UTC), event["type"] == "DELETED"):
            enqueue(key, event)

    @kopf.on.login(registry=registry)
    def login(**context: Any) -> kopf.ConnectionInfo | None:
        """Returns credentials that expire. Otherwise kopf reads a rotated token only after a request has failed."""
        info = kopf.login_via_client(**context)
        return replace(info, expiration=datetime.now(UTC) + _TOKEN_LIFETIME) if info else None

    await kopf.operator(
        registry=registry,
        settings=_kopf_settings(),
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        ready_flag=ready,
        stop_flag=stop,
    )
