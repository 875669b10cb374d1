"""One look at one run: observe, decide, write the status, act."""

import asyncio
import logging
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import aiohttp

from nrl_api import names
from nrl_api.assignment import Purpose
from nrl_api.base import Json
from nrl_api.errors import UserError
from nrl_api.spec import Spec, kind_of
from nrl_api.status import Attempt, Phase, Status
from nrl_api.validation import validate
from nrl_operator import keeping, metrics
from nrl_operator.cache import Cache, Key, Snapshot, pod_key
from nrl_operator.decide import decide
from nrl_operator.head import HeadClient
from nrl_operator.kube import CLUSTERS, EVENTS, PODS, RUNS, SECRETS, ApiError, Kube
from nrl_operator.manifests import jobs, objects
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.pods import PREFLIGHT
from nrl_operator.observed import WAIT_SECONDS, Action, ClusterState, Decision, Observed, Refusal
from nrl_operator.pod_state import PodState
from nrl_operator.tokens import Tokens

log = logging.getLogger(__name__)
_TRUST_CACHE_SECONDS = 30
_INVALID = (400, 413, 422)


@dataclass
class Reconciler:
    kube: Kube
    session: aiohttp.ClientSession
    cache: Cache
    tokens: Tokens
    site: Site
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
            observed = replace(observed, status=decision.status)
            if refusal := await self._act(observed, decision.action):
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
        observed = Observed(
            owner=owner,
            generation=run["metadata"]["generation"],
            spec=_spec(run),
            status=Status.model_validate(run.get("status", {})),
            reader=self.site.reader,
            now=datetime.now(UTC).replace(microsecond=0),
            cluster=snapshot.cluster,
            pods=tuple(pod for pod in pods if pod.role != PREFLIGHT),
            preflights=tuple(pod for pod in pods if pod.role == PREFLIGHT),
            save_request=annotations.get(names.SAVE_ANNOTATION, "")[:64] or None,
            handing_over=annotations.get(names.HAND_OVER_ANNOTATION) == "true",
            checks_image=annotations.get(names.CHECK_IMAGE_ANNOTATION) == "true" and "entrypoint" not in run["spec"],
        )
        if observed.offered and isinstance(observed.spec, Spec):
            observed = replace(observed, shape=objects.shape(observed.spec, self.site))
        if not (attempt := observed.watched):
            return observed
        if head := self._head(observed):
            # In this order: once the job has ended, the summary that follows is its last.
            job = await head.job()
            return replace(observed, job=job, summary=await head.summary())
        return observed if attempt.head else replace(observed, warning=await self._warning(observed))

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

    def _head(self, observed: Observed) -> HeadClient | None:
        head = observed.head
        if not head or not head.ip or head.node_lost or not observed.watched:
            return None
        job = jobs.job_id(observed.owner, observed.watched.number)
        return HeadClient(self.session, head.ip, self.tokens.of(observed.owner), job)

    async def _write(self, run: Json, observed: Observed, status: Status) -> Json:
        if status == observed.status:
            return run
        run = await self.kube.replace_status(run, status.document())
        self.cache.see_run(run)
        if status.phase and status.phase is not observed.status.phase:
            await self._announce(observed, status.phase, status.message or "")
        return run

    async def _announce(self, observed: Observed, phase: Phase, message: str) -> None:
        owner, now = observed.owner, observed.now.isoformat()
        log.info("%s/%s is %s: %s", owner.namespace, owner.name, phase, message)
        metrics.TRANSITIONS.labels(phase).inc()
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

    async def _act(self, observed: Observed, action: Action | None) -> Refusal | None:
        owner, attempt, head = observed.owner, observed.watched, self._head(observed)
        match action:
            case Action.CREATE_CLUSTER if attempt and isinstance(observed.spec, Spec):
                return await self._create(observed, observed.spec, attempt.cluster)
            case Action.CREATE_PREFLIGHT if attempt and isinstance(observed.spec, Spec):
                return await self._create_preflight(observed, observed.spec, attempt.number)
            case Action.SUBMIT if attempt and head and isinstance(observed.spec, Spec):
                return await head.submit(jobs.assignment(owner, observed.spec, attempt.number))
            case Action.REQUEST_STOP if head:
                await head.request_stop()
            case Action.REQUEST_SAVE if head and observed.save_request:
                await head.request_save(observed.save_request)
            case Action.STOP_JOB if head:
                await head.stop_job()
            case Action.SCALE if observed.cluster and isinstance(observed.spec, Spec):
                await self._scale(observed, observed.cluster, observed.spec.cluster.workers["rollout"].replicas)
            case Action.REMOVE_STRANDED:
                for pod in observed.stranded:
                    await self.kube.delete(PODS, owner.namespace, pod.name, pod.uid, force=True)
            case Action.DELETE_RUN:
                await self.kube.delete(RUNS, owner.namespace, owner.name, owner.uid)
            case Action.DELETE_CLUSTER if observed.cluster:
                await self.kube.delete(CLUSTERS, owner.namespace, owner.name, observed.cluster.uid)
            case Action.RELEASE_CLUSTER if observed.cluster:
                patch = objects.release_patch(observed.cluster.uid, observed.now)
                await self.kube.patch(CLUSTERS, owner.namespace, owner.name, patch)
            case Action.ADOPT_CLUSTER if observed.cluster:
                return await self._adopt(owner, observed.cluster)
            case Action.DELETE_PREFLIGHTS:
                for pod in observed.preflights:
                    await self.kube.delete(PODS, owner.namespace, pod.name, pod.uid)
        return None

    async def _scale(self, observed: Observed, cluster: ClusterState, replicas: int) -> None:
        pods = sorted(
            (pod for pod in observed.pods if pod.role == "rollout"), key=lambda pod: (pod.gone, not pod.ready)
        )
        patch = objects.scale_patch(cluster.uid, replicas, [pod.name for pod in pods[replicas:]])
        await self.kube.patch(CLUSTERS, observed.owner.namespace, observed.owner.name, patch)

    async def _adopt(self, owner: Owner, cluster: ClusterState) -> Refusal | None:
        try:
            await self.kube.create(SECRETS, objects.token_secret(owner, self.tokens.of(owner)))
            await self.kube.patch(CLUSTERS, owner.namespace, owner.name, objects.adopt_patch(cluster.uid, owner))
        except ApiError as error:
            return Refusal(f"Cannot take over the last run's pods: {error}", permanent=False)
        return None

    async def _create_preflight(self, observed: Observed, spec: Spec, attempt: int) -> Refusal | None:
        purpose: Purpose = "image" if observed.checks_image else "preflight"
        try:
            await self.kube.create(PODS, objects.preflight_pod(observed.owner, spec, self.site, attempt, purpose))
        except ApiError as error:
            return Refusal(f"Cannot create the preflight pod: {error}", permanent=error.code in _INVALID)
        return None

    async def _create(self, observed: Observed, spec: Spec, attempt: int) -> Refusal | None:
        owner, token = observed.owner, self.tokens.of(observed.owner)
        try:
            await self.kube.create(SECRETS, objects.token_secret(owner, token))
            cluster = objects.ray_cluster(owner, spec, self.site, attempt, token, observed.status.avoided_nodes)
            if await self.kube.create(CLUSTERS, cluster):
                return None
        except ApiError as error:
            if error.code == 404:
                return Refusal("This cluster has no RayCluster resource; install KubeRay", permanent=False)
            return Refusal(f"Cannot create the Ray cluster: {error}", permanent=error.code in _INVALID)
        return Refusal(f"Waiting for another RayCluster named {owner.name} to go", permanent=False)


def _spec(run: Json) -> Spec | str:
    try:
        return validate(kind_of(run["spec"]), run["spec"], lambda _: "spec.")
    except UserError as error:
        return str(error)


def _matters(observed: Observed, decision: Decision) -> bool:
    """Whether the decision could do harm, were the cache behind."""
    old, new = observed.status, decision.status
    changed = _course(new) != _course(old) or new.phase is not old.phase
    return changed or decision.action not in (None, Action.REQUEST_STOP, Action.REQUEST_SAVE, Action.STOP_JOB)


def _course(status: Status) -> list[Attempt]:
    return [attempt.model_copy(update={"step": None}) for attempt in status.attempts]
