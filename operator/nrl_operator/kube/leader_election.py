"""Lets one of several replicas act, through a Lease. Clocks are never compared between machines."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum, auto

import aiohttp

from nrl_api.schema.base import Json
from nrl_operator.kube.client import LEASES, ApiError, KubeClient

log = logging.getLogger(__name__)
_REQUEST_ERRORS = (ApiError, aiohttp.ClientError, TimeoutError)


class _Claim(Enum):
    OURS = auto()
    HELD_BY_ANOTHER = auto()
    RACED = auto()  # Someone else wrote first, and the next try will show who holds it.


class Lease:
    """This replica's side of the election. The leader renews the Lease, and a standby takes it once that stops."""

    def __init__(self, kube: KubeClient, namespace: str, name: str, identity: str, seconds: float = 15) -> None:
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._duration_seconds = seconds
        self._retry_seconds = seconds / 7.5
        self._seen_version = ""
        self._seen_at = 0.0  # When the Lease was first seen at that version, by our own clock.
        self._renewed_at: float | None = None
        self._acquired = asyncio.Event()

    @property
    def held(self) -> bool:
        """Whether this replica may act. That ends well before another may take the Lease."""
        return self._renewed_at is not None and time.monotonic() - self._renewed_at < self._duration_seconds * 2 / 3

    async def wait_until_acquired(self) -> None:
        await self._acquired.wait()

    async def keep(self) -> None:
        """Takes the Lease when it can, and returns once another has taken it. An outage only pauses the work."""
        while True:
            try:
                async with asyncio.timeout(self._duration_seconds / 3):
                    claim = await self._claim()
                if claim is _Claim.HELD_BY_ANOTHER and self._renewed_at is not None:
                    self._renewed_at = None
                    return
            except _REQUEST_ERRORS as error:
                log.warning("Could not take or renew the Lease: %r", error)
            await asyncio.sleep(self._retry_seconds)

    async def release(self) -> None:
        """Frees the Lease, so that the standby need not wait for it to expire."""
        self._renewed_at = None
        with suppress(*_REQUEST_ERRORS):
            async with asyncio.timeout(self._duration_seconds / 3):
                lease = await self._kube.get(LEASES, self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.replace(LEASES, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})

    async def _claim(self) -> _Claim:
        """Creates, takes or renews the Lease, unless another replica holds it."""
        asked_at = time.monotonic()
        lease = await self._kube.get(LEASES, self._namespace, self._name)
        if not lease:
            metadata = {"namespace": self._namespace, "name": self._name}
            if not await self._kube.create(LEASES, {"metadata": metadata, "spec": self._claimed_spec({})}):
                return _Claim.RACED
        elif self._is_held_by_another(lease):
            return _Claim.HELD_BY_ANOTHER
        else:
            try:
                await self._kube.replace(LEASES, lease | {"spec": self._claimed_spec(lease.get("spec", {}))})
            except ApiError as error:
                if error.code == 409:
                    return _Claim.RACED
                raise
        self._renewed_at = asked_at
        self._acquired.set()
        return _Claim.OURS

    def _is_held_by_another(self, lease: Json) -> bool:
        """Whether it names another holder, who has renewed it within its duration."""
        version = lease["metadata"]["resourceVersion"]
        if version != self._seen_version:
            self._seen_version = version
            self._seen_at = time.monotonic()
        is_free = lease.get("spec", {}).get("holderIdentity") in (None, "", self._identity)
        return not is_free and time.monotonic() - self._seen_at < self._duration_seconds

    def _claimed_spec(self, old: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        duration = max(1, round(self._duration_seconds))
        spec = old | {"holderIdentity": self._identity, "leaseDurationSeconds": duration, "renewTime": now}
        if old.get("holderIdentity") != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": old.get("leaseTransitions", -1) + 1}
        return spec
