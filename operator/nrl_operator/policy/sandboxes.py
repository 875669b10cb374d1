"""Which sandbox pods should exist, and what the trainer is told of them.

Each slot of the pool has one pod name, so there are never more pods than slots. To replace a pod is to delete it, and
to create another once its name is free.
"""

import hashlib
from collections.abc import Mapping
from datetime import timedelta

from nrl_api.causes import Cause
from nrl_api.errors import one_line
from nrl_api.protocol.sandbox_pods import (
    MAX_PROBLEM_CHARACTERS,
    ReadySandbox,
    SandboxDemand,
    SandboxRoster,
    SlotProblem,
)
from nrl_operator.policy import services
from nrl_operator.policy.actions import SyncSandboxes
from nrl_operator.policy.attempt_result import AttemptResult
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.stages import stage_of

CANNOT_CREATE = "Cannot create a sandbox pod: "
PULL_PATIENCE = timedelta(minutes=2)  # The kubelet tries about four times in that.
RESTART_PAUSE = timedelta(minutes=1)  # For a pod that could not start, since the next will hardly do better.
_MAX_WRITES = 64  # Of each kind in one reconcile, so that a large pool holds nothing else up.
_HOPELESS_PULLS = ("InvalidImageName", "ErrImageNeverPull")
_FAILED_PULLS = ("ErrImagePull", "ImagePullBackOff")
_IMAGE_NEEDS = "a sandbox's image needs python3 on its PATH, which a user other than root can run"


def sync_action(observed: Observed) -> SyncSandboxes | None:
    """Returns the action that creates and deletes sandbox pods and tells the trainer, if any of that is due."""
    cluster = observed.own_cluster
    if not observed.spec or not cluster or cluster.deleting:
        return None  # The pods belong to the cluster, so Kubernetes deletes them with it.
    missing = dict(list(missing_pods(observed).items())[:_MAX_WRITES])
    surplus = _surplus_pods(observed)

    attempt = observed.open_attempt
    job = observed.job_address(attempt) if attempt and attempt.head and observed.spec.sandbox_pool else None
    roster = _roster(observed, surplus)
    is_behind = job and observed.summary and observed.summary.roster_mark != roster.mark
    if not (missing or surplus or is_behind):
        return None
    return SyncSandboxes(
        cluster_uid=cluster.uid,
        spec=observed.spec,
        site=observed.site,
        admitted_placement=cluster.sandbox_placement,
        missing_pods=missing,
        surplus_pods=tuple(surplus[:_MAX_WRITES]),
        job=job,
        roster=roster,
    )


def missing_pods(observed: Observed) -> dict[int, str | None]:
    """Returns the slots that should get a pod now, each with the image that a row needs there, if one does."""
    pool = observed.spec.sandbox_pool if observed.spec else None
    if not pool or not services.are_guests_due(observed):
        return {}
    images = _row_images(observed) or {}
    taken = {pod.slot for pod in observed.sandbox_pods}
    return {slot: images.get(slot) for slot in range(pool.size) if slot not in taken}


def start_failure(observed: Observed) -> AttemptResult | None:
    """Returns a failure if the pool's own image does not come up. Otherwise the run would hold its GPUs for an hour."""
    pods = [pod for pod in observed.sandbox_pods if not pod.row_image and not pod.deleting]
    if any(pod.ready for pod in pods):
        return None
    for pod in pods:
        if problem := _final_problem(observed, pod):
            # A registry may come back, so a run that has trained gets a retry.
            cause = Cause.START_TIMEOUT if pod.waiting_reason in _FAILED_PULLS else Cause.BAD_SETUP
            return AttemptResult("Failed", cause, f"spec.sandbox.image: {problem}")
    return None


def shortage(observed: Observed) -> str | None:
    """Returns why a live run has fewer sandboxes than it should, unless they are merely starting."""
    if missing_pods(observed):
        # Without a new error the last one stays, or each try would wipe out why the last one failed.
        last_error = observed.action_error.message if observed.action_error else observed.status.message or ""
        if CANNOT_CREATE in last_error:
            return last_error[last_error.index(CANNOT_CREATE) :]
    troubled = [pod for pod in observed.sandbox_pods if pod.problem and (pod.failed_start or not pod.gone)]
    if not troubled:
        return None
    pod = min(troubled, key=lambda pod: pod.name)
    return f"Waiting for the sandbox pod {pod.name}: {pod.problem}"


def _demand(observed: Observed) -> SandboxDemand | None:
    """Returns what the trainer wants, or None if there is one and it cannot be asked just now."""
    attempt = observed.open_attempt
    if not attempt or not stage_of(attempt).has_job:
        return SandboxDemand()
    if not observed.summary:
        return None
    return observed.summary.sandbox_demand or SandboxDemand()


def _row_images(observed: Observed) -> Mapping[int, str] | None:
    """Returns the images that rows need, by slot, or None if that is unknown."""
    demand = _demand(observed)
    pool = observed.settings.sandbox
    if not pool or not pool.image_column:
        return {}  # Code in the run's pods may not choose images unless the manifest says so.
    return demand.images if demand else None


def _surplus_pods(observed: Observed) -> list[PodState]:
    pods = [pod for pod in observed.sandbox_pods if not pod.deleting]
    # A cluster that is kept after its run keeps no sandbox.
    if not observed.watched_attempt or services.is_back_in_its_queue(observed):
        return pods
    demand = _demand(observed)
    discarded = set(demand.discarded) if demand else set()
    images = _row_images(observed)

    def is_surplus(pod: PodState) -> bool:
        if images is not None and pod.slot is not None and pod.row_image != images.get(pod.slot):
            return True
        if pod.failed_start:
            return pod.time_on_node(observed.now) >= RESTART_PAUSE
        return pod.ended or pod.uid in discarded

    return list(filter(is_surplus, pods))


def _roster(observed: Observed, surplus: list[PodState]) -> SandboxRoster:
    leaving = {pod.uid for pod in surplus}
    pods = [pod for pod in observed.sandbox_pods if not pod.deleting and pod.uid not in leaving]
    working_images = {pod.row_image for pod in pods if pod.ready}
    ready = []
    problems = []
    for pod in sorted(pods, key=lambda pod: pod.name):
        if pod.slot is None:
            continue
        if pod.ready and pod.ip:
            ready.append(ReadySandbox(slot=pod.slot, image=pod.row_image, uid=pod.uid, address=pod.ip))
        elif pod.problem or pod.failed_start:
            final = None if pod.row_image in working_images else _final_problem(observed, pod)
            message = one_line(final or pod.problem or "it ended", MAX_PROBLEM_CHARACTERS)
            problems.append(SlotProblem(slot=pod.slot, image=pod.row_image, message=message, final=bool(final)))
    mark = hashlib.sha256(repr([ready, problems]).encode()).hexdigest()[:16]
    return SandboxRoster(mark=mark, ready=ready, problems=problems)


def _final_problem(observed: Observed, pod: PodState) -> str | None:
    """Returns why the pod will never be ready, if that is so."""
    if pod.failed_start:
        return f"{_IMAGE_NEEDS}, but the pod {pod.name} did not start: {pod.failed_start.cause}"
    keeps_failing = pod.waiting_reason in _FAILED_PULLS and pod.time_on_node(observed.now) >= PULL_PATIENCE
    if keeps_failing or pod.waiting_reason in _HOPELESS_PULLS:
        return f"the image cannot be pulled; check its name and the pull Secrets: {pod.problem}"
    return None
