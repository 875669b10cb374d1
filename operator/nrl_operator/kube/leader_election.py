"""Lets one of several replicas act, through a Lease. Clocks are never compared between machines."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp

from nrl_api.schema.base import Json
from nrl_operator.kube.client import LEASES, ApiError, KubeClient

log = logging.getLogger(__name__)
_TROUBLE = (ApiError, aiohttp.ClientError, TimeoutError)


class Lease:
    def __init__(self, kube: KubeClient, namespace: str, name: str, identity: str, seconds: float = 15) -> None:
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._pause = seconds / 7.5
        self._seen: tuple[str, float] = ("", 0.0)  # Its version, and since when.
        self._renewed_at: float | None = None
        self._taken = asyncio.Event()

    @property
    def held(self) -> bool:
        """Ends well before another may take it."""
        return self._renewed_at is not None and time.monotonic() - self._renewed_at < self._seconds * 2 / 3

    async def taken(self) -> None:
        await self._taken.wait()

    async def keep(self) -> None:
        """Takes it when it can, and returns once another has taken it from us. An outage only pauses the work."""
        while True:
            try:
                async with asyncio.timeout(self._seconds / 3):
                    if await self._claim() is False and self._renewed_at is not None:
                        self._renewed_at = None
                        return
            except _TROUBLE as error:
                log.warning("Could not take or renew the Lease: %r", error)
            await asyncio.sleep(self._pause)

    async def release(self) -> None:
        """So that the other need not wait it out."""
        self._renewed_at = None
        with suppress(*_TROUBLE):
            async with asyncio.timeout(self._seconds / 3):
                lease = await self._kube.get(LEASES, self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.replace(LEASES, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})

    async def _claim(self) -> bool | None:
        """False if it is another's, and None if a race leaves that open."""
        asked_at = time.monotonic()
        lease = await self._kube.get(LEASES, self._namespace, self._name)
        if not lease:
            metadata = {"namespace": self._namespace, "name": self._name}
            if not await self._kube.create(LEASES, {"metadata": metadata, "spec": self._ours({})}):
                return None
        elif self._is_anothers(lease):
            return False
        else:
            try:
                await self._kube.replace(LEASES, lease | {"spec": self._ours(lease.get("spec", {}))})
            except ApiError as error:
                if error.code == 409:
                    return None
                raise
        self._renewed_at = asked_at
        self._taken.set()
        return True

    def _is_anothers(self, lease: Json) -> bool:
        if (version := lease["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = version, time.monotonic()
        free = lease.get("spec", {}).get("holderIdentity") in (None, "", self._identity)
        return not free and time.monotonic() - self._seen[1] < self._seconds

    def _ours(self, old: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        change = {"acquireTime": now, "leaseTransitions": old.get("leaseTransitions", -1) + 1}
        return (
            old
            | {"holderIdentity": self._identity, "leaseDurationSeconds": max(1, round(self._seconds)), "renewTime": now}
            | ({} if old.get("holderIdentity") == self._identity else change)
        )
