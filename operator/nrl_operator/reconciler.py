"""One look at one run: observe, decide, write the status, act."""

import asyncio
import logging
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from nrl_api import names
from nrl_api.base import Json
from nrl_api.errors import UserError
from nrl_api.spec import Spec, kind_of
from nrl_api.status import Attempt, Phase, Status
from nrl_api.validation import validate
from nrl_operator import keeping, logs, metrics, profiles
from nrl_operator.cache import Cache, Key, Snapshot, pod_key
from nrl_operator.decide import decide
from nrl_operator.executor import Executor
from nrl_operator.kube import CLUSTERS, EVENTS, PODS, RUNS, WORKLOADS, ApiError, Kube
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.pods import PREFLIGHT
from nrl_operator.observed import WAIT_SECONDS, Action, ClusterState, Decision, Observed
from nrl_operator.pod_state import PodState
from nrl_operator.work_queue import Slots

log = logging.getLogger(__name__)
_TRUST_CACHE_SECONDS = 30
_ON_THE_HEAD = (Action.SUBMIT, Action.REQUEST_STOP, Action.REQUEST_SAVE, Action.STOP_JOB)


@dataclass
class Reconciler:
    kube: Kube
    cache: Cache
    executor: Executor
    site: Site
    slots: Slots
    _confirmed_at: dict[Key, float] = field(default_factory=dict)

    async def __call__(self, key: Key) -> float | None:
        snapshot = self.cache[key]
        observed = await self._observe(snapshot)
        overdue = time.monotonic() - self._confirmed_at.setdefault(key, time.monotonic()) > _TRUST_CACHE_SECONDS
        if observed and (overdue or _matters(observed, decide(observed))):
            snapshot = await self._read_live(key)
            observed = await self._observe(snapshot)
        if not observed or not snapshot.run:
            self._confirmed_at.pop(key, None)
            return await self._remove_unclaimed(key)

        decision = decide(observed)
        try:
            run = await self._write(snapshot.run, observed, decision.status)
            if observed.ending_is_in(decision.status) and (head := self.executor.head(observed)):
                async with self.slots.lent():
                    await head.confirm_ending()
            observed = replace(observed, status=decision.status)
            async with self.slots.lent() if decision.action in _ON_THE_HEAD else nullcontext():
                refusal = await self.executor.act(observed, decision.action)
            if refusal:
                decision = decide(replace(observed, refusal=refusal))
                await self._write(run, observed, decision.status)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            self._confirmed_at[key] = -_TRUST_CACHE_SECONDS  # Someone changed the run meanwhile: read it afresh.
            return 0.1
        return decision.requeue_seconds

    async def _remove_unclaimed(self, key: Key) -> float | None:
        left = keeping.seconds_left_unclaimed(self.cache[key].cluster, datetime.now(UTC))
        if left != 0:
            return left
        live = await self._read_live(key)
        if live.cluster and not live.run and keeping.seconds_left_unclaimed(live.cluster, datetime.now(UTC)) == 0:
            await self.kube.delete(CLUSTERS, *key, live.cluster.uid)
        return WAIT_SECONDS

    async def _read_live(self, key: Key) -> Snapshot:
        before = self.cache[key]
        run, cluster, pods = await asyncio.gather(
            self.kube.get(RUNS, *key),
            self.kube.get(CLUSTERS, *key),
            self.kube.items(PODS, key[0], labelSelector=f"{names.RUN_LABEL}={key[1]}"),
        )
        live = Snapshot(run, ClusterState.of(cluster) if cluster else None, {pod_key(p): PodState.of(p) for p in pods})
        self.cache.forget_missing(key, before, live)
        self._confirmed_at[key] = time.monotonic()
        return live

    async def _observe(self, snapshot: Snapshot) -> Observed | None:
        run = snapshot.run
        if not run or "deletionTimestamp" in run["metadata"]:
            return None
        owner = Owner.of(run)
        pods, annotations = snapshot.own_pods(owner.pod_uid), run["metadata"].get("annotations", {})
        spec, status = _spec(run), Status.model_validate(run.get("status", {}))
        choice = await profiles.choose(self.kube, run["spec"], status)
        site = self.site.under(choice.spec)
        observed = Observed(
            owner=owner,
            generation=run["metadata"]["generation"],
            spec=site.profile.fill(spec) if isinstance(spec, Spec) else spec,
            status=status,
            site=site,
            profile=choice.frozen,
            profile_problem=choice.problem,
            now=datetime.now(UTC).replace(microsecond=0),
            cluster=snapshot.cluster,
            pods=tuple(pod for pod in pods if pod.role != PREFLIGHT),
            preflights=tuple(pod for pod in pods if pod.role == PREFLIGHT),
            save_request=annotations.get(names.SAVE_ANNOTATION, "")[:64] or None,
            handing_over=annotations.get(names.HAND_OVER_ANNOTATION) == "true",
            checks_image=annotations.get(names.CHECK_IMAGE_ANNOTATION) == "true" and "entrypoint" not in run["spec"],
        )
        if observed.offered and isinstance(observed.spec, Spec):
            observed = replace(observed, shape=objects.shape(observed.spec, site))
        if not (attempt := observed.watched):
            return observed
        if head := self.executor.head(observed):
            async with self.slots.lent():
                # In this order: once the job has ended, the summary that follows is its last.
                job = await head.job()
                return replace(observed, job=job, summary=await head.summary())
        if (cluster := observed.own_cluster) and cluster.suspended:
            return replace(observed, queue_reason=await self._queue_reason(owner, cluster))
        return observed if attempt.head else replace(observed, warning=await self._warning(observed))

    async def _queue_reason(self, owner: Owner, cluster: ClusterState) -> str | None:
        selector = f"kueue.x-k8s.io/job-uid={cluster.uid}"
        for kind in WORKLOADS:
            try:
                return _why_queued(await self.kube.items(kind, owner.namespace, labelSelector=selector))
            except ApiError as error:
                if error.code != 404:
                    raise
        return None

    async def _warning(self, observed: Observed) -> str | None:
        """A volume that cannot be mounted, or a cluster that KubeRay refuses, shows only in an Event."""
        pods = observed.pods + observed.preflights
        stuck = [pod.uid for pod in pods if pod.scheduled and not pod.started and not pod.problem]
        if not observed.pods and observed.own_cluster:
            stuck = [observed.own_cluster.uid]
        if not stuck:
            return None
        selector = f"type=Warning,reason!=FailedScheduling,involvedObject.uid={min(stuck)}"
        events = await self.kube.items(EVENTS, observed.owner.namespace, fieldSelector=selector)
        newest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return f"{newest['involvedObject']['name']}: {newest.get('message', '')}" if newest else None

    async def _write(self, run: Json, observed: Observed, status: Status) -> Json:
        if status == observed.status:
            return run
        run = await self.kube.replace_status(run, status.document())
        self.cache.see_run(run)
        metrics.count(observed.owner.namespace, observed.status, status)
        if status.phase and status.phase is not observed.status.phase:
            await self._announce(observed, status.phase, status.message or "")
        return run

    async def _announce(self, observed: Observed, phase: Phase, message: str) -> None:
        owner, now = observed.owner, observed.now.isoformat()
        log.info(
            "%s/%s is %s: %s",
            owner.namespace,
            owner.name,
            phase,
            message,
            extra=logs.about(owner.namespace, owner.name),
        )
        event = {
            "metadata": {"namespace": owner.namespace, "generateName": f"{owner.name}-"},
            "involvedObject": owner.reference | {"namespace": owner.namespace},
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
            log.warning("Could not post an Event for %s/%s: %s", owner.namespace, owner.name, error)


def _spec(run: Json) -> Spec | str:
    try:
        return validate(kind_of(run["spec"]), run["spec"], lambda _: "spec.")
    except UserError as error:
        return str(error)


def _why_queued(workloads: list[Json]) -> str | None:
    """Kueue says it in these conditions: first while it looks for quota, and then while admission checks run."""
    statuses = [workload.get("status", {}) for workload in workloads]
    unmet = {c["type"]: c.get("message") for s in statuses for c in s.get("conditions", ()) if c["status"] == "False"}
    checks = (c.get("message") for s in statuses for c in s.get("admissionChecks", ()) if c.get("state") != "Ready")
    return next(filter(None, [unmet.get("QuotaReserved"), *checks, unmet.get("Admitted")]), None)


def _matters(observed: Observed, decision: Decision) -> bool:
    """Whether the decision could do harm, were the cache behind."""
    old, new = observed.status, decision.status
    changed = _course(new) != _course(old) or new.phase is not old.phase
    return changed or decision.action not in (None, Action.REQUEST_STOP, Action.REQUEST_SAVE, Action.STOP_JOB)


def _course(status: Status) -> list[Attempt]:
    return [attempt.model_copy(update={"step": None}) for attempt in status.attempts]
