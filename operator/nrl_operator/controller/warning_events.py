"""Reads Warning Events. A volume that cannot be mounted, or a cluster that KubeRay refuses, shows only there."""

import asyncio
from dataclasses import dataclass, field

from nrl_operator.kube.client import EVENTS, KubeClient
from nrl_operator.policy.decision import SLOW_POLL
from nrl_operator.policy.observed import Observed

_FIELD_SELECTOR = "type=Warning,reason!=FailedScheduling"


@dataclass
class WarningEvents:
    """A short-lived list for each namespace. Its runs share it, since the API server reads all Events for any list."""

    kube: KubeClient
    fresh_seconds: float = SLOW_POLL.seconds - 1
    _lists: dict[str, asyncio.Task[dict[str, str]]] = field(default_factory=dict)

    async def newest_for(self, observed: Observed) -> str | None:
        """Returns the newest warning about a pod that is stuck for no visible reason, or a cluster without pods."""
        if observed.own_cluster and not observed.pods:
            stuck_uids = [observed.own_cluster.uid]
        else:
            pods = observed.pods + observed.preflights
            stuck_uids = [pod.uid for pod in pods if pod.scheduled and not pod.started and not pod.problem]
        if not stuck_uids:
            return None
        namespace = observed.owner.namespace
        if namespace not in self._lists:
            self._lists[namespace] = asyncio.create_task(self._list(namespace))
        warnings = await self._lists[namespace]
        return next((warnings[uid] for uid in sorted(stuck_uids) if uid in warnings), None)

    async def _list(self, namespace: str) -> dict[str, str]:
        """Returns the newest warning about each object, by the object's UID."""
        warnings: dict[str, str] = {}
        timestamps: dict[str, str] = {}
        try:
            async for event in self.kube.items(EVENTS, namespace, fieldSelector=_FIELD_SELECTOR):
                subject = event["involvedObject"]
                uid = subject.get("uid", "")
                timestamp = event.get("lastTimestamp") or ""
                if timestamp >= timestamps.get(uid, ""):
                    timestamps[uid] = timestamp
                    warnings[uid] = f"{subject.get('name')}: {event.get('message', '')}"
        finally:
            asyncio.get_running_loop().call_later(self.fresh_seconds, self._lists.pop, namespace)
        return warnings
