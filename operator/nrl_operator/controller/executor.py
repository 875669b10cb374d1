"""Carries out what was decided. Every action is safe to repeat."""

from dataclasses import dataclass

import aiohttp

from nrl_api.protocol.job_config import Purpose
from nrl_api.schema.base import Json
from nrl_api.spec.root import Spec
from nrl_operator.controller.head_client import HeadClient
from nrl_operator.controller.tokens import Tokens
from nrl_operator.kube.client import BY_KIND, CLUSTERS, PODS, RUNS, ApiError, KubeClient
from nrl_operator.manifests import jobs, objects, services
from nrl_operator.manifests.inputs import Owner
from nrl_operator.policy import services as side_services
from nrl_operator.policy.observed import Action, ActionError, ClusterState, Observed

_INVALID = (400, 413, 422)
_PROVIDERS = {"RayCluster": "KubeRay", "ComputeDomain": "NVIDIA's DRA driver, or unset spec.cluster.computeDomain"}


@dataclass
class Executor:
    kube: KubeClient
    session: aiohttp.ClientSession
    tokens: Tokens

    def head(self, observed: Observed) -> HeadClient | None:
        head = observed.head
        if not head or not head.ip or head.node_lost or not observed.watched:
            return None
        job = jobs.job_id(observed.owner, observed.watched.number)
        return HeadClient(self.session, head.ip, self.tokens.of(observed.owner), job)

    def token_secret(self, owner: Owner) -> str:
        """The name of the run's Secret, which changes with the operator's key."""
        return str(objects.token_secret(owner, self.tokens.of(owner))["metadata"]["name"])

    async def act(self, observed: Observed, action: Action | None) -> ActionError | None:
        owner = observed.owner
        attempt = observed.watched
        head = self.head(observed)
        match action:
            case Action.CREATE_CLUSTER if attempt and isinstance(observed.spec, Spec):
                return await self._create(observed, observed.spec, attempt.cluster)
            case Action.CREATE_PREFLIGHT if attempt and isinstance(observed.spec, Spec):
                return await self._create_preflight(observed, observed.spec, attempt.number)
            case Action.SUBMIT if attempt and head and isinstance(observed.spec, Spec):
                assignment = jobs.job_config(owner, observed.spec, attempt.number)
                return await head.submit(assignment.model_copy(update={"cluster_id": observed.cluster_id}))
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
            case Action.VACATE_NODES:
                for pod in observed.pods_under_notice:
                    await self.kube.delete(PODS, owner.namespace, pod.name, pod.uid)
            case Action.RESTORE_TOKEN:
                return await self._create_all([objects.token_secret(owner, self.tokens.of(owner))])
            case Action.DELETE_RUN:
                await self.kube.delete(RUNS, owner.namespace, owner.name, owner.uid)
            case Action.DELETE_CLUSTER if observed.cluster:
                await self.kube.delete(CLUSTERS, owner.namespace, owner.name, observed.cluster.uid)
            case Action.RELEASE_CLUSTER if observed.cluster:
                await self._release(observed, observed.cluster)
            case Action.ADOPT_CLUSTER if observed.cluster and isinstance(observed.spec, Spec):
                return await self._adopt(observed, observed.spec, observed.cluster)
            case Action.SYNC_SERVICES if observed.cluster and isinstance(observed.spec, Spec):
                return await self._sync_services(observed, observed.spec, observed.cluster)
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

    async def _sync_services(self, observed: Observed, spec: Spec, cluster: ClusterState) -> ActionError | None:
        owner = observed.owner
        missing = side_services.missing(observed)
        for pod in side_services.surplus(observed):
            await self.kube.delete(PODS, owner.namespace, pod.name, pod.uid)
        addresses = [services.kubernetes_service(owner, each, cluster.uid) for each in spec.services or () if missing]
        pods = [services.pod(owner, spec, observed.site, name, cluster.uid) for name in missing]
        return await self._create_all([*addresses, *pods])

    async def _release(self, observed: Observed, cluster: ClusterState) -> None:
        owner = observed.owner
        await self._create_all(objects.released_cluster_policies(owner, observed.site, cluster.uid))
        await self.kube.patch(CLUSTERS, owner.namespace, owner.name, objects.release_patch(cluster.uid, observed.now))

    async def _adopt(self, observed: Observed, spec: Spec, cluster: ClusterState) -> ActionError | None:
        owner = observed.owner
        if refusal := await self._create_all(
            objects.cluster_prerequisites(owner, spec, observed.site, self.tokens.of(owner))
        ):
            return refusal
        try:
            await self.kube.patch(CLUSTERS, owner.namespace, owner.name, objects.adopt_patch(cluster.uid, owner))
        except ApiError as error:
            return ActionError(f"Cannot take over the last run's pods: {error}", permanent=False)
        return None

    async def _create_preflight(self, observed: Observed, spec: Spec, attempt: int) -> ActionError | None:
        purpose: Purpose = "image" if observed.checks_image else "preflight"
        try:
            await self.kube.create(PODS, objects.preflight_pod(observed.owner, spec, observed.site, attempt, purpose))
        except ApiError as error:
            return ActionError(f"Cannot create the preflight pod: {error}", permanent=error.code in _INVALID)
        return None

    async def _create(self, observed: Observed, spec: Spec, attempt: int) -> ActionError | None:
        owner = observed.owner
        token = self.tokens.of(observed.owner)
        if refusal := await self._create_all(objects.cluster_prerequisites(owner, spec, observed.site, token)):
            return refusal
        status = observed.status
        cluster = objects.ray_cluster(
            owner,
            spec,
            observed.site,
            attempt,
            token,
            status.avoided_nodes,
            status.memory_estimate,
            status.disk_estimate,
        )
        try:
            if await self.kube.create(CLUSTERS, cluster):
                return None
        except ApiError as error:
            return _refusal(cluster, error)
        return ActionError(f"Waiting for another RayCluster named {owner.name} to go", permanent=False)

    async def _create_all(self, documents: list[Json]) -> ActionError | None:
        for document in documents:
            try:
                await self.kube.create(BY_KIND[document["kind"]], document)
            except ApiError as error:
                return _refusal(document, error)
        return None


def _refusal(document: Json, error: ApiError) -> ActionError:
    kind = document["kind"]
    if error.code == 404 and kind in _PROVIDERS:
        return ActionError(f"This cluster has no {kind} resource; install {_PROVIDERS[kind]}", permanent=False)
    what = "Ray cluster" if kind == "RayCluster" else f"{kind} {document['metadata']['name']}"
    return ActionError(f"Cannot create the {what}: {error}", permanent=error.code in _INVALID)
