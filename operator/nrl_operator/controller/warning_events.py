"""A volume that cannot be mounted, or a cluster that KubeRay refuses, shows only in an Event."""

import asyncio
from dataclasses import dataclass, field

from nrl_operator.kube.client import EVENTS, KubeClient
from nrl_operator.policy.observed import WAIT_SECONDS, Observed

_OF_INTEREST = "type=Warning,reason!=FailedScheduling"


@dataclass
class Warnings:
    """The API server reads all of a namespace's Events for any question, so its runs share one answer."""

    kube: KubeClient
    fresh_seconds: float = WAIT_SECONDS - 1
    _answers: dict[str, asyncio.Task[dict[str, str]]] = field(default_factory=dict)

    async def of(self, observed: Observed) -> str | None:
        pods = observed.pods + observed.preflights
        stuck = [pod.uid for pod in pods if pod.scheduled and not pod.started and not pod.problem]
        if not observed.pods and observed.own_cluster:
            stuck = [observed.own_cluster.uid]
        if not stuck:
            return None
        if (namespace := observed.owner.namespace) not in self._answers:
            self._answers[namespace] = asyncio.create_task(self._newest(namespace))
        warnings = await self._answers[namespace]
        return next((warnings[uid] for uid in sorted(stuck) if uid in warnings), None)

    async def _newest(self, namespace: str) -> dict[str, str]:
        """By the UID of what it is about."""
        newest: dict[str, tuple[str, str]] = {}
        try:
            async for event in self.kube.items(EVENTS, namespace, fieldSelector=_OF_INTEREST):
                subject = event["involvedObject"]
                when = event.get("lastTimestamp") or ""
                uid = subject.get("uid", "")
                if uid not in newest or when >= newest[uid][0]:
                    newest[uid] = when, f"{subject.get('name')}: {event.get('message', '')}"
        finally:
            asyncio.get_running_loop().call_later(self.fresh_seconds, self._answers.pop, namespace)
        return {uid: warning for uid, (_, warning) in newest.items()}
