"""Moments in the life of a run, each reached through `decide` itself. e2e/ shows the same on a real cluster."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from nrl_api.protocol.events import AttemptEnded, AttemptSummary
from nrl_api.status import Checkpoint, Progress, Status
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy.actions import (
    CreateCluster,
    CreatePreflight,
    DeleteCluster,
    DeletePreflights,
    RequestStop,
    SubmitJob,
)
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.decide import decide
from nrl_operator.policy.observed import JobPhase, Observed, RayJob
from nrl_operator.policy.pod_state import ContainerExit, PodState
from tests.support.common import spec

# Short names, for the tables of cases.
CREATE = CreateCluster
SUBMIT = SubmitJob
STOP = RequestStop
DELETE = DeleteCluster
CHECK = CreatePreflight
CLEAR = DeletePreflights

NOW = datetime(2026, 1, 1, tzinfo=UTC)
HEAD = PodState("h", "head-1", "head", "10.0.0.1", scheduled=True, started=True, ready=True, node="a")
WORKER = replace(HEAD, name="w", uid="worker-1", role="trainer", ip="10.0.0.2", node="b")
ENGINE = replace(HEAD, name="e", uid="engine-1", role="rollout", ip="10.0.0.3", node="c")
PREFLIGHT_POD = PodState("p", "preflight-1", "preflight", scheduled=True, started=True, attempt="1")
CLUSTER = ClusterState("cluster-1", "run-1", "1")
TRAINING = AttemptSummary(
    message="Training",
    progress=Progress(step=3, total_steps=9, seconds_left=60),
    checkpoints=[Checkpoint(step=2, path="p")],
    tail=["line"],
)
ACTIVE = RayJob(JobPhase.ACTIVE)
MISSING = RayJob(JobPhase.MISSING)
ENDED = RayJob(JobPhase.ENDED, "code 137", NOW)
SUSPENDED = spec(suspend=True)
NO_RETRIES = spec(retries={"infrastructure": 0, "application": 0})
INVALID_SPEC = {"spec": None, "spec_error": "spec.x: bad"}
GPUS = {"trainer": {"gpus": 8}}
SILENT = {"job": RayJob(), "summary": None}
GONE = SILENT | {"cluster": None, "pods": ()}


def at(seconds):
    return NOW + timedelta(seconds=seconds)


def after(observed, **changes):
    """Returns what the next reconcile sees, once the decision on this one has been written."""
    return replace(observed, status=Status.model_validate(decide(observed).status.document()), **changes)


def decide_with(observed, **changes):
    return decide(replace(observed, **changes))


def expect(base, changes, phase, action, words):
    """Checks the decision's phase, the type of its action, words of its message, and its conditions."""
    decision = decide_with(base, **changes)
    assert decision.status.phase == phase
    assert action_type(decision) == action
    assert words in decision.status.message
    holding = {condition.type for condition in decision.status.conditions if condition.status == "True"}
    health = holding & {"Ready", "Reconciling", "Stalled"}
    assert holding - health == {"Complete" if phase == "Succeeded" else phase} & {"Complete", "Failed", "Suspended"}
    assert len(health) == 1


def action_type(decision):
    return decision.action and type(decision.action)


def condition(status, kind):
    return next(condition for condition in status.conditions if condition.type == kind)


def training(**changes):
    return TRAINING.model_copy(update=changes)


def ended(outcome, message="words", summary=TRAINING, **details):
    return {"job": ENDED, "summary": summary.after(AttemptEnded(outcome=outcome, message=message, **details))}


def preflight_pod_with(*container_exit, **changes):
    return {
        "preflights": (
            replace(PREFLIGHT_POD, exit=ContainerExit(*container_exit) if container_exit else None, **changes),
        )
    }


def leaving(pod, **changes):
    return replace(pod, ready=False, deleting=True, grace_ends=at(600), **changes)


def on_dead_node(pod):
    return leaving(pod, node_lost=True)


def restarted(pod, reason="Error", seconds=0):
    return replace(pod, restarts=1, crash=ContainerExit(137, reason, ""), crashed_at=at(seconds))


def passed(observed):
    """Returns the observation once its preflight has passed, if it is waiting for one."""
    if observed.open_attempt.checked or observed.spec.entrypoint:
        return observed
    done = preflight_pod_with(0, "Completed", "", attempt=str(observed.open_attempt.number))
    return after(
        replace(observed, cluster=None, pods=(), **done), preflights=(), cluster=observed.cluster, pods=observed.pods
    )


def preflight_result(outcome="Failed", commit=None, **details):
    message = AttemptSummary(ended=AttemptEnded(outcome=outcome, **details), commit=commit).model_dump_json(
        by_alias=True
    )
    return preflight_pod_with(int(outcome == "Failed"), "Error", message)


def run_up(observed, summary=TRAINING, **world):
    """Takes an attempt that has just begun to where it trains."""
    observed = passed(observed)
    cluster = replace(CLUSTER, attempt=str(observed.open_attempt.cluster))
    ready = replace(observed, **({"cluster": cluster, "pods": (HEAD, WORKER)} | SILENT | world))
    return after(after(ready, job=ACTIVE, summary=summary))


NEW = Observed(Owner("ns", "run", "run-1"), 1, spec(), Status(), Site(), NOW)
CREATING = passed(after(NEW))
READY = replace(CREATING, cluster=CLUSTER, pods=(HEAD, WORKER))
SUBMITTING = after(READY)
RUNNING = run_up(CREATING)
STOPPING = after(replace(RUNNING, spec=SUSPENDED))
LEAVING = after(replace(STOPPING, **ended("Stopped", "Stopped after step 3")), **SILENT)
STOPPED = after(replace(LEAVING, **GONE))
RESUMING = passed(after(replace(STOPPED, spec=spec()), cluster=replace(CLUSTER, attempt="2"), pods=(HEAD, WORKER)))
RESUMED = after(RESUMING)
BAD_EDIT = ended("Failed", "cannot import", AttemptSummary(), cause="BadInput")
HELD = after(replace(RESUMED, **BAD_EDIT), **GONE)
RECOVERING = after(replace(RUNNING, **ended("Failed", cause="Crashed")))
CHECKING = after(replace(NEW, spec=spec(cluster=GPUS)), preflights=(PREFLIGHT_POD,))
CHECKED = after(replace(CHECKING, **preflight_pod_with(0, "Completed", "")))
