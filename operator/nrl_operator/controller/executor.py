"""Executes the actions that `policy` has decided on. It decides nothing itself."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import assert_never

from nrl_api.errors import one_line
from nrl_api.protocol.sandbox_pods import MAX_PROBLEM_CHARACTERS, SlotProblem
from nrl_api.schema.base import Json
from nrl_operator import logs
from nrl_operator.controller.head_client import HeadClients
from nrl_operator.controller.tokens import Tokens
from nrl_operator.kube.client import BY_KIND, CLUSTERS, PODS, RUNS, ApiError, KubeClient
from nrl_operator.manifests import jobs, objects, sandboxes, services
from nrl_operator.manifests.inputs import Owner
from nrl_operator.policy.actions import (
    Action,
    ActionError,
    AdoptCluster,
    CreateCluster,
    CreatePreflight,
    DeleteCluster,
    DeletePreflights,
    DeleteRun,
    ForceDeletePods,
    HeadAction,
    ReleaseCluster,
    RequestSave,
    RequestStop,
    RestoreToken,
    ScaleRollout,
    StopJob,
    SubmitJob,
    SyncSandboxes,
    SyncServices,
    VacateNodes,
)
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.sandboxes import CANNOT_CREATE

log = logging.getLogger(__name__)
_INVALID_OBJECT_CODES = (400, 413, 422)
# What to install if the API server does not know a kind.
_PROVIDERS = {"RayCluster": "KubeRay", "ComputeDomain": "NVIDIA's DRA driver, or unset spec.cluster.computeDomain"}


@dataclass
class Executor:
    """Turns each action into requests to the API server or to the run's head pod."""

    kube: KubeClient
    heads: HeadClients
    tokens: Tokens

    async def execute(self, owner: Owner, action: Action) -> ActionError | None:
        """Returns an error that the run's status should show. Any other is raised, and the work queue tries again."""
        match action:
            case CreatePreflight():
                return await self._create_preflight(owner, action)
            case CreateCluster():
                return await self._create_cluster(owner, action)
            case AdoptCluster():
                return await self._adopt_cluster(owner, action)
            case SyncServices():
                return await self._sync_services(owner, action)
            case RestoreToken():
                return await self._create_all([objects.token_secret(owner, self.tokens.of(owner))])
            case SubmitJob() | RequestStop() | RequestSave() | StopJob():
                return await self._send_to_head(owner, action)
            case ReleaseCluster():
                await self._release_cluster(owner, action)
            case ScaleRollout(cluster_uid, replicas, surplus_pods, group, group_index):
                patch = objects.scale_patch(cluster_uid, replicas, list(surplus_pods), group, group_index)
                await self.kube.patch(CLUSTERS, owner.namespace, owner.name, patch)
            case DeletePreflights(pods) | VacateNodes(pods):
                await self._delete_pods(owner, pods)
            case ForceDeletePods(pods):
                await self._delete_pods(owner, pods, force=True)
            case DeleteCluster(cluster_uid):
                await self.kube.delete(CLUSTERS, owner.namespace, owner.name, cluster_uid)
            case DeleteRun():
                await self.kube.delete(RUNS, owner.namespace, owner.name, owner.uid)
            case _:
                assert_never(action)
        return None

    async def sync_sandboxes(self, owner: Owner, action: SyncSandboxes) -> ActionError | None:
        """Returns an error as `execute` does. The job is told of it too, since a row may be waiting for that pod."""
        refusals = await self._create_sandboxes(owner, action)
        if action.job and (head := self.heads.of_job(owner, action.job)):
            problems = [_slot_problem(slot, action.missing_pods[slot], error) for slot, error in refusals.items()]
            await head.send_roster(action.roster.model_copy(update={"problems": action.roster.problems + problems}))
        await self._delete_pods(owner, action.surplus_pods)  # Only now, so that the job does not lease them meanwhile.
        for slot, error in refusals.items():
            is_invalid = error.code in _INVALID_OBJECT_CODES and not action.missing_pods[slot]
            return ActionError(f"{CANNOT_CREATE}{error}", permanent=is_invalid)
        return None

    async def _create_sandboxes(self, owner: Owner, action: SyncSandboxes) -> dict[int, ApiError]:
        """Returns the API server's refusals, by slot."""
        if not action.missing_pods:
            return {}
        template = sandboxes.template(owner, action.spec, action.site)
        template = sandboxes.with_admitted_placement(template, action.admitted_placement)
        refusals_by_image: dict[str | None, ApiError] = {}
        refusals = {}
        for slot, row_image in action.missing_pods.items():
            if row_image not in refusals_by_image:
                try:
                    await self.kube.create(PODS, sandboxes.pod(owner, template, action.cluster_uid, slot, row_image))
                except ApiError as error:
                    refusals_by_image[row_image] = error
            if row_image in refusals_by_image:
                refusals[slot] = refusals_by_image[row_image]
        return refusals

    async def _send_to_head(self, owner: Owner, action: HeadAction) -> ActionError | None:
        head = self.heads.of_job(owner, action.job)
        if not head:
            # This is like a head that does not answer: the policy asks again, or finds that the pod is lost.
            message = "%s/%s has no reachable head pod, so %s was not sent"
            fields = logs.run_fields(owner.namespace, owner.name)
            log.info(message, owner.namespace, owner.name, type(action).__name__, extra=fields)
            return None
        match action:
            case SubmitJob():
                config = jobs.job_config(owner, action.spec, action.attempt, cluster_id=action.cluster_id)
                return await head.submit(config)
            case RequestStop():
                await head.request_stop()
            case RequestSave():
                await head.request_save(action.request)
            case StopJob():
                await head.stop_job()
            case _:
                assert_never(action)
        return None

    async def _create_preflight(self, owner: Owner, action: CreatePreflight) -> ActionError | None:
        pod = objects.preflight_pod(owner, action.spec, action.site, action.attempt, action.purpose)
        try:
            await self.kube.create(PODS, pod)
        except ApiError as error:
            is_invalid = error.code in _INVALID_OBJECT_CODES
            return ActionError(f"Cannot create the preflight pod: {error}", permanent=is_invalid)
        return None

    async def _create_cluster(self, owner: Owner, action: CreateCluster) -> ActionError | None:
        token = self.tokens.of(owner)
        prerequisites = objects.cluster_prerequisites(owner, action.spec, action.site, token)
        if action_error := await self._create_all(prerequisites):
            return action_error
        cluster = objects.ray_cluster(
            owner,
            action.spec,
            action.site,
            action.attempt,
            token,
            avoided_nodes=action.avoided_nodes,
            memory_estimate=action.memory_estimate,
            disk_estimate=action.disk_estimate,
        )
        try:
            created = await self.kube.create(CLUSTERS, cluster)
        except ApiError as error:
            return _creation_error(cluster, error)
        if not created:
            return ActionError(f"Waiting for another RayCluster named {owner.name} to go", permanent=False)
        return None

    async def _release_cluster(self, owner: Owner, action: ReleaseCluster) -> None:
        # The run's own policies go with the run. So if these cannot be made, the cluster is not released.
        for policy in objects.released_cluster_policies(owner, action.site, action.cluster_uid):
            await self.kube.create(BY_KIND[policy["kind"]], policy)
        patch = objects.release_patch(action.cluster_uid, action.released_at)
        await self.kube.patch(CLUSTERS, owner.namespace, owner.name, patch)

    async def _adopt_cluster(self, owner: Owner, action: AdoptCluster) -> ActionError | None:
        prerequisites = objects.cluster_prerequisites(owner, action.spec, action.site, self.tokens.of(owner))
        if action_error := await self._create_all(prerequisites):
            return action_error
        try:
            await self.kube.patch(CLUSTERS, owner.namespace, owner.name, objects.adopt_patch(action.cluster_uid, owner))
        except ApiError as error:
            return ActionError(f"Cannot take over the last run's pods: {error}", permanent=False)
        return None

    async def _sync_services(self, owner: Owner, action: SyncServices) -> ActionError | None:
        await self._delete_pods(owner, action.surplus_pods)
        if not action.missing_pods:
            return None
        spec = action.spec
        documents = services.kubernetes_services(owner, spec, action.cluster_uid)
        documents += [services.pod(owner, spec, action.site, name, action.cluster_uid) for name in action.missing_pods]
        return await self._create_all(documents)

    async def _delete_pods(self, owner: Owner, pods: Iterable[PodState], *, force: bool = False) -> None:
        for pod in pods:
            await self.kube.delete(PODS, owner.namespace, pod.name, pod.uid, force=force)

    async def _create_all(self, documents: list[Json]) -> ActionError | None:
        """Creates those that do not exist yet, and stops at the first error."""
        for document in documents:
            try:
                await self.kube.create(BY_KIND[document["kind"]], document)
            except ApiError as error:
                return _creation_error(document, error)
        return None


def _slot_problem(slot: int, row_image: str | None, error: ApiError) -> SlotProblem:
    is_denied = error.code in _INVALID_OBJECT_CODES or (error.code == 403 and "quota" not in str(error))
    message = one_line(f"its pod cannot be created: {error}", MAX_PROBLEM_CHARACTERS)
    return SlotProblem(slot=slot, image=row_image, message=message, final=is_denied)


def _creation_error(document: Json, error: ApiError) -> ActionError:
    kind = document["kind"]
    if error.code == 404 and kind in _PROVIDERS:
        return ActionError(f"This cluster has no {kind} resource; install {_PROVIDERS[kind]}", permanent=False)
    subject = "Ray cluster" if kind == "RayCluster" else f"{kind} {document['metadata']['name']}"
    return ActionError(f"Cannot create the {subject}: {error}", permanent=error.code in _INVALID_OBJECT_CODES)
