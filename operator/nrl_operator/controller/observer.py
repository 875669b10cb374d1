"""Gathers everything that `policy` decides from. This is where a run's spec and status are parsed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from nrl_api import names
from nrl_api.errors import UserError
from nrl_api.schema.base import Json
from nrl_api.schema.validation import validate
from nrl_api.spec.root import Spec
from nrl_api.spec.training_spec import spec_model_for
from nrl_api.status import Status
from nrl_operator.controller import profiles
from nrl_operator.controller.cache import RunObjects
from nrl_operator.controller.head_client import HeadClients
from nrl_operator.controller.tokens import Tokens
from nrl_operator.controller.warning_events import WarningEvents
from nrl_operator.kube.client import NAMESPACES, WORKLOADS, ApiError, KubeClient
from nrl_operator.kube.work_queue import ConcurrencyLimit, Key
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.objects import template_hash
from nrl_operator.manifests.pods import PREFLIGHT
from nrl_operator.policy import gitops
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.peer_state import sweep_of

_MAX_SAVE_REQUEST_CHARACTERS = 64


@dataclass(frozen=True)
class _ParsedSpec:
    document: Json
    spec: Spec | None
    error: str = ""


@dataclass
class Observer:
    """Makes an `Observed` of a run's objects, asking its head pod, Kueue and the Events where that helps."""

    kube: KubeClient
    site: Site
    tokens: Tokens
    heads: HeadClients
    warning_events: WarningEvents
    limit: ConcurrencyLimit
    _specs: dict[Key, _ParsedSpec] = field(default_factory=dict)  # Of live runs, since parsing one takes 2 ms.
    _cluster_id: str | None = None

    async def observe(self, run: Json, objects: RunObjects, nodes: Mapping[str, NodeState]) -> Observed:
        owner = Owner.of(run)
        annotations = run["metadata"].get("annotations", {})
        parsed = self._parse_spec(owner, run["spec"])
        status = Status.model_validate(run.get("status", {}))
        profile = await profiles.choose(self.kube, owner.namespace, run["spec"], status)
        site = self.site.with_profile(profile.spec)
        pods = objects.own_pods(owner.pod_uid)
        node_names = {pod.node for pod in pods if pod.node}
        node_names.update(name for attempt in status.attempts for name in attempt.spot_nodes or ())
        observed = Observed(
            owner=owner,
            generation=run["metadata"]["generation"],
            spec=site.profile.fill(parsed.spec) if parsed.spec else None,
            spec_error=parsed.error,
            status=status,
            site=site,
            now=datetime.now(UTC).replace(microsecond=0),
            save_request=annotations.get(names.SAVE_ANNOTATION, "")[:_MAX_SAVE_REQUEST_CHARACTERS] or None,
            handing_over=annotations.get(names.HAND_OVER_ANNOTATION) == "true",
            checks_image=annotations.get(names.CHECK_IMAGE_ANNOTATION) == "true" and "entrypoint" not in run["spec"],
            applied_by=gitops.applied_by(run["metadata"]),
            is_pruned=names.PRUNED_ANNOTATION in annotations,
            sweep=sweep_of(run),
            created_at=run["metadata"].get("creationTimestamp", ""),
            profile=profile.frozen,
            profile_problem=profile.problem,
            cluster=objects.cluster,
            pods=tuple(pod for pod in pods if pod.role != PREFLIGHT),
            preflights=tuple(pod for pod in pods if pod.role == PREFLIGHT),
            nodes={name: nodes[name] for name in node_names if name in nodes},
            token_secret=self.tokens.secret_name(owner),
            cluster_id=await self._read_cluster_id(),
        )
        if (observed.released_cluster or status.kept_cluster) and observed.spec:
            observed = replace(observed, template_hash=template_hash(observed.spec, site))
        return await self._with_attempt_details(observed)

    def forget(self, key: Key) -> None:
        """Drops what is cached of a run that is gone or at rest."""
        self._specs.pop(key, None)

    def _parse_spec(self, owner: Owner, document: Json) -> _ParsedSpec:
        key = owner.namespace, owner.name
        if key not in self._specs or self._specs[key].document != document:
            try:
                self._specs[key] = _ParsedSpec(
                    document, validate(spec_model_for(document), document, lambda _: "spec.")
                )
            except UserError as error:
                self._specs[key] = _ParsedSpec(document, None, str(error))
        return self._specs[key]

    async def _with_attempt_details(self, observed: Observed) -> Observed:
        """Adds what the attempt's head pod reports or, if it has none yet, what the attempt is waiting for."""
        attempt = observed.watched_attempt
        if not attempt:
            return observed
        if head := self.heads.of_watched_attempt(observed):
            async with self.limit.released():
                # In this order: once the job has ended, the summary that follows is its last.
                job = await head.job()
                summary = await head.summary()
            return replace(observed, job=job, summary=summary)

        cluster = observed.own_cluster
        if cluster and cluster.suspended:
            return replace(observed, queue_reason=await self._read_queue_reason(observed.owner, cluster.uid))
        preflight_pod = observed.preflight_pod
        if preflight_pod and preflight_pod.gated_in:
            return replace(observed, queue_reason=await self._read_queue_reason(observed.owner, preflight_pod.uid))
        if attempt.head:
            return observed
        return replace(observed, warning=await self.warning_events.newest_for(observed))

    async def _read_cluster_id(self) -> str | None:
        """Returns the UID of kube-system, which by convention serves as the id that Kubernetes gives no cluster."""
        if not self._cluster_id and (namespace := await self.kube.get(NAMESPACES, "", "kube-system")):
            self._cluster_id = namespace["metadata"]["uid"]
        return self._cluster_id

    async def _read_queue_reason(self, owner: Owner, uid: str) -> str | None:
        """Returns why Kueue has not admitted the cluster or pod with that UID."""
        selector = f"kueue.x-k8s.io/job-uid={uid}"
        for resource in WORKLOADS:  # One for each version of Kueue's API.
            try:
                workloads = self.kube.items(resource, owner.namespace, labelSelector=selector)
                return _why_queued([workload async for workload in workloads])
            except ApiError as error:
                if error.code != 404:
                    raise
        return None


def _why_queued(workloads: list[Json]) -> str | None:
    """Returns what Kueue says: first while it looks for quota, and then while admission checks run."""
    unmet_conditions = {}
    pending_checks = []
    for workload in workloads:
        status = workload.get("status", {})
        for condition in status.get("conditions", ()):
            if condition["status"] == "False":
                unmet_conditions[condition["type"]] = condition.get("message")
        for check in status.get("admissionChecks", ()):
            if check.get("state") != "Ready":
                pending_checks.append(check.get("message"))
    messages = [unmet_conditions.get("QuotaReserved"), *pending_checks, unmet_conditions.get("Admitted")]
    return next(filter(None, messages), None)
