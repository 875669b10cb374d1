"""Opens an attempt: on a new cluster, or on the last one's."""

import hashlib
import json
from dataclasses import replace
from datetime import timedelta

from nrl_api.causes import Cause
from nrl_api.spec.root import LIVE_FIELDS, Spec
from nrl_api.status import Attempt, Phase
from nrl_operator.manifests import memory
from nrl_operator.policy import preflight, usage
from nrl_operator.policy.finalize import finalize
from nrl_operator.policy.observed import POLL_SECONDS, WAIT_SECONDS, Action, Decision, Observed
from nrl_operator.policy.readiness import NO_PODS_YET

JOB_STOP_GRACE = timedelta(minutes=2)


def spec_hash(spec: Spec) -> str:
    """Leaves defaults out, so that a new field in a new operator disturbs no live run."""
    chosen = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=LIVE_FIELDS)
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:16]


def recovering(observed: Observed, spec: Spec, last: Attempt) -> Decision:
    """The next attempt keeps the cluster, and so the healthy pods, if the last one's job is surely over."""
    assert last.retry_at
    assert last.ended_at
    cluster = observed.own_cluster
    head = observed.head

    def wait(what: str, action: Action | None = None, seconds: float = POLL_SECONDS) -> Decision:
        message = f"{what}. Attempt {last.number} ended: {last.message}"
        return Decision(finalize(observed, Phase.RECOVERING, message), action, seconds)

    if overdue := usage.past_deadline(observed):
        status = finalize(observed, Phase.FAILED, overdue, last.model_copy(update={"retry_at": None}), Cause.DEADLINE)
        return Decision(status, observed.tear_down, POLL_SECONDS)
    # Also if Ray has restarted there: the kubelet reports that late, so the job may have gone to the new Ray.
    same_head = bool(head and not head.ended)
    may_live = same_head and not observed.job.over
    keeps = bool(
        cluster
        and not cluster.deleting
        and last.cause not in (Cause.GPU_FAULT, Cause.START_TIMEOUT)
        and not observed.key_was_replaced
        and not any(pod.reporter_crash for pod in observed.pods)
        and not (same_head and not last.submitted)  # A submission that timed out may yet start.
        and not (may_live and observed.now - last.ended_at > JOB_STOP_GRACE)
    )
    if not keeps and (cluster or observed.pods):
        return wait("Waiting for the old pods to go", observed.tear_down)
    if may_live:
        return wait("Ending its job", Action.STOP_JOB, POLL_SECONDS / 2)
    if observed.now < last.retry_at:
        return wait(f"Restarting at {last.retry_at:%H:%M:%S} UTC", None, POLL_SECONDS)
    attempt = new_attempt(observed, spec).model_copy(update={"restart": True, "checked": last.checked})
    if not keeps:
        return begin(observed, spec, attempt)
    attempt = attempt.model_copy(update={"cluster": last.cluster})
    return Decision(finalize(observed, Phase.RECOVERING, "Restarting on the same cluster", attempt), None, 0)


def new_attempt(observed: Observed, spec: Spec) -> Attempt:
    last = observed.last_attempt
    number = last.number + 1 if last else 1
    return Attempt(
        number=number,
        cluster=number,
        spec_hash=spec_hash(spec),
        started_at=observed.now,
        resumed_from=observed.kept_step,
    )


def begin(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    if preflight.is_needed(spec) and not attempt.checked:
        status = finalize(observed, Phase.PENDING, preflight.CHECKING, attempt)
        return Decision(status, Action.CREATE_PREFLIGHT, WAIT_SECONDS)
    status = finalize(observed, Phase.PENDING, NO_PODS_YET, attempt)  # As it will say next, which saves a write.
    return Decision(status, Action.CREATE_CLUSTER, WAIT_SECONDS)


def take_over(observed: Observed, spec: Spec) -> Decision | None:
    """Begins on the pods of an earlier run. Those are held already, so the driver's checks serve as the preflight."""
    cluster = observed.offered
    if not cluster or observed.status.attempts or observed.checks_image or cluster.shape != observed.shape:
        return None
    if memory.sizing_hash(spec) not in (None, cluster.sizing):  # A pod's request cannot change.
        return None
    if spec.cluster.compute_domain:  # Theirs has gone with their run.
        return None
    if not (cluster.run_uid and cluster.attempt and cluster.attempt.isdecimal()):
        return None
    attempt = new_attempt(observed, spec).model_copy(update={"cluster": int(cluster.attempt), "checked": True})
    heir = replace(observed, owner=replace(observed.owner, inherited=cluster.run_uid))
    return Decision(finalize(heir, Phase.STARTING, "Taking over the last run's pods", attempt), None, 0)
