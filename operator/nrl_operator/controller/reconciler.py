"""One look at one run: observe, decide, write the status, act."""

import asyncio
import logging
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple

from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.schema.base import Json
from nrl_api.schema.validation import validate
from nrl_api.spec.root import Spec, spec_model_for
from nrl_api.status import Attempt, Phase, Status
from nrl_operator import logs, metrics
from nrl_operator.controller import profiles
from nrl_operator.controller.cache import Cache, RunObjects, pod_key
from nrl_operator.controller.executor import Executor
from nrl_operator.controller.head_listeners import Listeners
from nrl_operator.controller.warning_events import Warnings
from nrl_operator.kube.client import (
    CLUSTERS,
    EVENTS,
    NAMESPACES,
    PAGE_SIZE,
    PODS,
    RUNS,
    WORKLOADS,
    ApiError,
    KubeClient,
)
from nrl_operator.kube.work_queue import Key, Slots
from nrl_operator.manifests import objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.pods import PREFLIGHT
from nrl_operator.policy import cluster_reuse, gitops
from nrl_operator.policy.decide import decide
from nrl_operator.policy.observed import (
    POLL_SECONDS,
    QUIET_SECONDS,
    WAIT_SECONDS,
    Action,
    ClusterState,
    Decision,
    Observed,
)
from nrl_operator.policy.pod_state import PodState

log = logging.getLogger(__name__)
_TRUST_CACHE_SECONDS = 30
_ROUTINE_WAITS = (POLL_SECONDS, WAIT_SECONDS, QUIET_SECONDS)
_ON_THE_HEAD = (Action.SUBMIT, Action.REQUEST_STOP, Action.REQUEST_SAVE, Action.STOP_JOB)


class _Look(NamedTuple):
    run: Json
    observed: Observed
    decision: Decision


@dataclass
class Reconciler:
    kube: KubeClient
    cache: Cache
    executor: Executor
    site: Site
    slots: Slots
    listeners: Listeners
    warnings: Warnings
    _confirmed_at: dict[Key, float] = field(default_factory=dict)
    _specs: dict[Key, tuple[Json, Spec | str]] = field(default_factory=dict)  # Of live runs; checking one takes 2 ms.
    _cluster_id: str | None = None

    async def __call__(self, key: Key) -> float | None:
        look = await self._careful_look(key)
        self.listeners.follow(key, self.executor.head(look.observed) if look else None)
        if not look:
            self._confirmed_at.pop(key, None)
            self._specs.pop(key, None)
            return await self._remove_unclaimed(key)

        run, observed, decision = look
        try:
            run = await self._write(run, observed, decision.status)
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
            self._confirmed_at[key] = -math.inf  # Someone changed the run meanwhile: read it afresh.
            return 0.1
        if (seconds := decision.requeue_seconds) is None:
            del self._specs[key]
        return seconds * self.listeners.crowding() if seconds in _ROUTINE_WAITS else seconds

    async def _careful_look(self, key: Key) -> _Look | None:
        """The more harm a decision could do, the fresher is what it rests on."""
        unconfirmed = time.monotonic() - self._confirmed_at.setdefault(key, time.monotonic())
        trusted = unconfirmed < _TRUST_CACHE_SECONDS * self.listeners.crowding() ** 2
        look = await self._look(self.cache[key]) if trusted else None
        if not trusted or (look and _matters(look) and not _ends_an_attempt(look)):
            look = await self._look(await self._read_live(key, self.cache.pods_version))
        return await self._look(await self._read_live(key)) if look and _ends_an_attempt(look) else look

    async def _look(self, snapshot: RunObjects) -> _Look | None:
        if not snapshot.run or "deletionTimestamp" in snapshot.run["metadata"]:
            return None
        observed = await self._observe(snapshot.run, snapshot)
        return _Look(snapshot.run, observed, decide(observed))

    async def _remove_unclaimed(self, key: Key) -> float | None:
        left = cluster_reuse.seconds_left_unclaimed(self.cache[key].cluster, datetime.now(UTC))
        if left != 0:
            return left
        live = await self._read_live(key)
        if live.cluster and not live.run and cluster_reuse.seconds_left_unclaimed(live.cluster, datetime.now(UTC)) == 0:
            await self.kube.delete(CLUSTERS, *key, live.cluster.uid)
        return WAIT_SECONDS

    async def _read_live(self, key: Key, pods_since: int | None = None) -> RunObjects:
        before = self.cache[key]
        run, cluster, pods = await asyncio.gather(
            self.kube.get(RUNS, *key), self.kube.get(CLUSTERS, *key), self._read_pods(key, pods_since)
        )
        live = RunObjects(run, ClusterState.of(cluster) if cluster else None, pods)
        self.cache.forget_missing(key, before, live)
        self._confirmed_at[key] = time.monotonic()
        return live

    async def _read_pods(self, key: Key, since: int | None) -> dict[tuple[str, str], PodState]:
        """With `since`, the API server's cache answers for a small run. Otherwise it may decode every pod there."""
        namespace = key[0]
        selector = f"{names.RUN_LABEL}={key[1]}"
        if since and len(self.cache[key].pods) <= PAGE_SIZE:
            pods = await self.kube.cached_items(PODS, namespace, since, labelSelector=selector)
            return {pod_key(pod): PodState.of(pod) for pod in pods}
        return {
            pod_key(pod): PodState.of(pod) async for pod in self.kube.items(PODS, namespace, labelSelector=selector)
        }

    async def _read_cluster_id(self) -> str | None:
        """Kubernetes gives a cluster no id, so by convention the UID of kube-system serves as one."""
        if not self._cluster_id and (namespace := await self.kube.get(NAMESPACES, "", "kube-system")):
            self._cluster_id = namespace["metadata"]["uid"]
        return self._cluster_id

    async def _observe(self, run: Json, snapshot: RunObjects) -> Observed:
        owner = Owner.of(run)
        pods = snapshot.own_pods(owner.pod_uid)
        annotations = run["metadata"].get("annotations", {})
        spec = self._spec(owner, run)
        status = Status.model_validate(run.get("status", {}))
        choice = await profiles.choose(self.kube, owner.namespace, run["spec"], status)
        site = self.site.with_profile(choice.spec)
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
            nodes={pod.node: self.cache.nodes[pod.node] for pod in pods if pod.node and pod.node in self.cache.nodes},
            token_secret=self.executor.token_secret(owner),
            applied_by=gitops.applied_by(run["metadata"]),
            cluster_id=await self._read_cluster_id(),
        )
        if observed.offered and isinstance(observed.spec, Spec):
            observed = replace(observed, shape=objects.template_hash(observed.spec, site))
        if not (attempt := observed.watched):
            return observed
        if head := self.executor.head(observed):
            async with self.slots.lent():
                # In this order: once the job has ended, the summary that follows is its last.
                job = await head.job()
                return replace(observed, job=job, summary=await head.summary())
        if (cluster := observed.own_cluster) and cluster.suspended:
            return replace(observed, queue_reason=await self._queue_reason(owner, cluster.uid))
        if observed.preflight and observed.preflight.gated_in:
            return replace(observed, queue_reason=await self._queue_reason(owner, observed.preflight.uid))
        return observed if attempt.head else replace(observed, warning=await self.warnings.of(observed))

    def _spec(self, owner: Owner, run: Json) -> Spec | str:
        key = owner.namespace, owner.name
        if key not in self._specs or self._specs[key][0] != run["spec"]:
            self._specs[key] = run["spec"], _checked(run["spec"])
        return self._specs[key][1]

    async def _queue_reason(self, owner: Owner, uid: str) -> str | None:
        selector = f"kueue.x-k8s.io/job-uid={uid}"
        for kind in WORKLOADS:
            try:
                workloads = self.kube.items(kind, owner.namespace, labelSelector=selector)
                return _why_queued([workload async for workload in workloads])
            except ApiError as error:
                if error.code != 404:
                    raise
        return None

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
        owner = observed.owner
        now = observed.now.isoformat()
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


def _checked(spec: Json) -> Spec | str:
    try:
        return validate(spec_model_for(spec), spec, lambda _: "spec.")
    except UserError as error:
        return str(error)


def _why_queued(workloads: list[Json]) -> str | None:
    """Kueue says it in these conditions: first while it looks for quota, and then while admission checks run."""
    statuses = [workload.get("status", {}) for workload in workloads]
    unmet = {c["type"]: c.get("message") for s in statuses for c in s.get("conditions", ()) if c["status"] == "False"}
    checks = (c.get("message") for s in statuses for c in s.get("admissionChecks", ()) if c.get("state") != "Ready")
    return next(filter(None, [unmet.get("QuotaReserved"), *checks, unmet.get("Admitted")]), None)


def _ends_an_attempt(look: _Look) -> bool:
    was_open = look.observed.attempt
    return any(was_open and each.number == was_open.number and each.outcome for each in look.decision.status.attempts)


def _matters(look: _Look) -> bool:
    """Whether the decision could do harm, were the cache behind."""
    _, observed, decision = look
    old = observed.status
    new = decision.status
    if not (old.phase or observed.cluster):
        return False  # A new run: its first write fails if it has changed, and a name that is taken is noticed.
    changed = _course(new) != _course(old) or new.phase is not old.phase
    return changed or decision.action not in (None, Action.REQUEST_STOP, Action.REQUEST_SAVE, Action.STOP_JOB)


def _course(status: Status) -> list[Attempt]:
    return [attempt.model_copy(update={"step": None, "downloaded_at": None}) for attempt in status.attempts]
