"""One reconcile of one run: observe, decide, write the status, act."""

import asyncio
import math
import time
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.status import Attempt, Status
from nrl_operator.controller.cache import Cache, PodKey, RunObjects, pod_key
from nrl_operator.controller.executor import Executor
from nrl_operator.controller.head_client import HeadClients
from nrl_operator.controller.long_polls import LongPolls
from nrl_operator.controller.observer import Observer
from nrl_operator.controller.peers import SweepLocks, peers_of
from nrl_operator.controller.status_writer import StatusWriter
from nrl_operator.controller.warning_events import WarningEvents
from nrl_operator.kube.client import CLUSTERS, PAGE_SIZE, PODS, RUNS, ApiError, KubeClient
from nrl_operator.kube.work_queue import ConcurrencyLimit, Key
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy import cluster_reuse
from nrl_operator.policy.actions import ActionError, HeadAction, RequestSave, RequestStop, StopJob
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.decide import decide
from nrl_operator.policy.decision import SLOW_POLL, Decision
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.updates import updated

_TRUST_CACHE_SECONDS = 30
_CONFLICT_RETRY_SECONDS = 0.1


class _Plan(NamedTuple):
    """A decision, with what it was made from."""

    run: Json
    observed: Observed
    decision: Decision


class Reconciler:
    """Brings one run a step closer to its spec. The work queue calls it, never twice at once for the same run."""

    def __init__(
        self,
        kube: KubeClient,
        cache: Cache,
        site: Site,
        heads: HeadClients,
        long_polls: LongPolls,
        limit: ConcurrencyLimit,
    ) -> None:
        self._kube = kube
        self._cache = cache
        self._heads = heads
        self._long_polls = long_polls
        self._limit = limit
        self._observer = Observer(kube, site, heads.tokens, heads, WarningEvents(kube), limit)
        self._status_writer = StatusWriter(kube, cache)
        self._executor = Executor(kube, heads, heads.tokens)
        self._sweep_locks = SweepLocks(limit)
        self._confirmed_at: dict[Key, float] = {}  # When each run was last read past the cache.

    async def reconcile(self, key: Key) -> float | None:
        """Returns the seconds until the run should be reconciled again, or None if only an event need wake it."""
        async with self._sweep_locks.held_for(self._cache[key].run):
            return await self._reconcile(key)

    async def _reconcile(self, key: Key) -> float | None:
        plan = await self._plan(key)
        self._long_polls.follow(key, self._heads.of_watched_attempt(plan.observed) if plan else None)
        if not plan:
            self._confirmed_at.pop(key, None)
            self._observer.forget(key)
            return await self._delete_unclaimed_cluster(key)

        try:
            decision = await self._carry_out(plan)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            self._confirmed_at[key] = -math.inf  # Someone changed the run meanwhile: read it afresh.
            return _CONFLICT_RETRY_SECONDS

        if decision.requeue is None:
            self._observer.forget(key)
            return None
        if decision.requeue.routine:
            return decision.requeue.seconds * self._long_polls.load_factor()
        return decision.requeue.seconds

    async def _carry_out(self, plan: _Plan) -> Decision:
        """Writes the status and executes the action. If that fails, decides again, so that the status says why."""
        run, observed, decision = plan
        run = await self._status_writer.write(run, observed, decision.status)
        if observed.reported_result_is_in(decision.status) and (head := self._heads.of_watched_attempt(observed)):
            async with self._limit.released():
                await head.confirm_result_recorded()
        if action_error := await self._execute(observed.owner, decision):
            observed = replace(observed, status=decision.status, action_error=action_error)
            decision = decide(observed)
            await self._status_writer.write(run, observed, decision.status)
        return decision

    async def _execute(self, owner: Owner, decision: Decision) -> ActionError | None:
        """Executes the decision's actions. A head pod that is slow to answer holds up no other run."""
        sandbox_error = None
        if decision.sandboxes:
            async with self._limit.released() if decision.sandboxes.job else nullcontext():
                sandbox_error = await self._executor.sync_sandboxes(owner, decision.sandboxes)
        if decision.action is None:
            return sandbox_error
        async with self._limit.released() if isinstance(decision.action, HeadAction) else nullcontext():
            return await self._executor.execute(owner, decision.action) or sandbox_error

    async def _plan(self, key: Key) -> _Plan | None:
        """Observes and decides. Returns None if the run is gone.

        The more harm a decision could do, the fresher are the objects that it rests on: ours from the watches, then
        the API server's cache, and to end an attempt, a consistent read.
        """
        confirmed_at = self._confirmed_at.setdefault(key, time.monotonic())
        trust_seconds = _TRUST_CACHE_SECONDS * self._long_polls.load_factor() ** 2
        if time.monotonic() - confirmed_at < trust_seconds:
            plan = await self._plan_from(self._cache[key])
            needs_confirming = plan is not None and _could_do_harm(plan) and not _ends_an_attempt(plan)
        else:
            plan = None
            needs_confirming = True

        if needs_confirming:
            plan = await self._plan_from(await self._read_live(key, self._cache.pods_version))
        if plan and _ends_an_attempt(plan):
            plan = await self._plan_from(await self._read_live(key))
        return plan

    async def _plan_from(self, objects: RunObjects) -> _Plan | None:
        if not objects.run or "deletionTimestamp" in objects.run["metadata"]:
            return None
        observed = await self._observer.observe(objects.run, objects, self._cache.nodes)
        observed = replace(observed, peers=peers_of(objects.run, self._cache))
        return _Plan(objects.run, observed, decide(observed))

    async def _delete_unclaimed_cluster(self, key: Key) -> float | None:
        """Deletes a released cluster once no run has come to adopt it. Returns the seconds until the next check."""
        seconds_left = cluster_reuse.seconds_left_unclaimed(self._cache[key].cluster, datetime.now(UTC))
        if seconds_left != 0:
            return seconds_left
        live = await self._read_live(key)
        if live.cluster and not live.run and cluster_reuse.seconds_left_unclaimed(live.cluster, datetime.now(UTC)) == 0:
            namespace, name = key
            await self._kube.delete(CLUSTERS, namespace, name, live.cluster.uid)
        return SLOW_POLL.seconds

    async def _read_live(self, key: Key, pods_version: int | None = None) -> RunObjects:
        """Reads the run's objects from the API server. With `pods_version`, the pods need only be that fresh."""
        namespace, name = key
        cached = self._cache[key]
        run, cluster, pods = await asyncio.gather(
            self._kube.get(RUNS, namespace, name),
            self._kube.get(CLUSTERS, namespace, name),
            self._read_pods(key, pods_version),
        )
        live = RunObjects(run, ClusterState.of(cluster) if cluster else None, pods)
        self._cache.forget_missing(key, cached, live)
        self._confirmed_at[key] = time.monotonic()
        return live

    async def _read_pods(self, key: Key, min_version: int | None) -> dict[PodKey, PodState]:
        """Lists the run's pods.

        With `min_version`, the API server's cache answers for a small run. Otherwise the server may decode every pod
        of the namespace.
        """
        namespace, name = key
        selector = f"{names.RUN_LABEL}={name}"
        if min_version and len(self._cache[key].pods) <= PAGE_SIZE:
            pods = await self._kube.cached_items(PODS, namespace, min_version, labelSelector=selector)
            return {pod_key(pod): PodState.of(pod) for pod in pods}
        listing = self._kube.items(PODS, namespace, labelSelector=selector)
        return {pod_key(pod): PodState.of(pod) async for pod in listing}


def _ends_an_attempt(plan: _Plan) -> bool:
    was_open = plan.observed.open_attempt
    if not was_open:
        return False
    return any(attempt.number == was_open.number and attempt.outcome for attempt in plan.decision.status.attempts)


def _could_do_harm(plan: _Plan) -> bool:
    """Whether the decision could do harm, were the cache behind."""
    old = plan.observed.status
    new = plan.decision.status
    if not old.phase and not plan.observed.cluster:
        return False  # A new run: its first write fails if it has changed, and a name that is taken is noticed.
    if new.phase is not old.phase or _attempts_without_progress(new) != _attempts_without_progress(old):
        return True
    return not isinstance(plan.decision.action, RequestStop | RequestSave | StopJob | None)


def _attempts_without_progress(status: Status) -> list[Attempt]:
    return [updated(attempt, step=None, downloaded_at=None) for attempt in status.attempts]
