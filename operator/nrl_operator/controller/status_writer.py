"""Writes a run's status, and reports each change of phase in the log, the metrics and an Event."""

import logging
from dataclasses import dataclass

from nrl_api.schema.base import Json
from nrl_api.status import Phase, Status
from nrl_operator import logs, metrics
from nrl_operator.controller.cache import Cache
from nrl_operator.kube.client import EVENTS, ApiError, KubeClient
from nrl_operator.policy.observed import Observed

log = logging.getLogger(__name__)


@dataclass
class StatusWriter:
    """The only writer of RLRuns' statuses."""

    kube: KubeClient
    cache: Cache

    async def write(self, run: Json, observed: Observed, status: Status) -> Json:
        """Writes the status if it has changed, and returns the run as it is now stored."""
        if status == observed.status:
            return run
        run = await self.kube.replace_status(run, status.document())
        self.cache.on_run_event(run)
        metrics.count_status_change(observed.owner.namespace, observed.status, status)
        if status.phase and status.phase is not observed.status.phase:
            await self._announce_phase(observed, status.phase, status.message or "")
        return run

    async def _announce_phase(self, observed: Observed, phase: Phase, message: str) -> None:
        namespace = observed.owner.namespace
        name = observed.owner.name
        now = observed.now.isoformat()
        log.info("%s/%s is %s: %s", namespace, name, phase, message, extra=logs.run_fields(namespace, name))
        event = {
            "metadata": {"namespace": namespace, "generateName": f"{name}-"},
            "involvedObject": observed.owner.reference | {"namespace": namespace},
            "type": "Warning" if phase in (Phase.FAILED, Phase.RECOVERING) else "Normal",
            "reason": phase,
            "message": message,
            "source": {"component": "nrl-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self.kube.create(EVENTS, event)
        except ApiError as error:
            log.warning("Could not post an Event for %s/%s: %s", namespace, name, error)
