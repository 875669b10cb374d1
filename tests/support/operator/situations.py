"""Moments in the life of a run, each reached through `decide` itself. e2e/ shows the same on a real cluster."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from nrl_api.protocol.events import AttemptEnded, AttemptSummary
from nrl_api.status import Checkpoint, Progress, Status
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy.decide import decide
from nrl_operator.policy.observed import Action, ClusterState, Job, JobPhase, Observed
from nrl_operator.policy.pod_state import Exit, PodState
from tests.support.common import spec

CREATE = Action.CREATE_CLUSTER
SUBMIT = Action.SUBMIT
STOP = Action.REQUEST_STOP
DELETE = Action.DELETE_CLUSTER
CHECK = Action.CREATE_PREFLIGHT
CLEAR = Action.DELETE_PREFLIGHTS

NOW = datetime(2026, 1, 1, tzinfo=UTC)
HEAD = PodState("h", "head-1", "head", "10.0.0.1", scheduled=True, started=True, ready=True, node="a")
WORKER = replace(HEAD, name="w", uid="worker-1", role="trainer", ip="10.0.0.2", node="b")
ENGINE = replace(HEAD, name="e", uid="engine-1", role="rollout", ip="10.0.0.3", node="c")
CHECKER = PodState("p", "preflight-1", "preflight", scheduled=True, started=True, attempt="1")
CLUSTER = ClusterState("cluster-1", "run-1", "1")
TRAINING = AttemptSummary(
    message="Training",
    progress=Progress(step=3, total_steps=9, seconds_left=60),
    checkpoints=[Checkpoint(step=2, path="p")],
    tail=["line"],
)
ACTIVE = Job(JobPhase.ACTIVE)
MISSING = Job(JobPhase.MISSING)
ENDED = Job(JobPhase.ENDED, "code 137", NOW)
SUSPENDED = spec(suspend=True)
NO_RETRIES = spec(retries={"infrastructure": 0, "application": 0})
GPUS = {"trainer": {"gpus": 8}}
SILENT = {"job": Job(), "summary": None}
GONE = SILENT | {"cluster": None, "pods": ()}


def at(seconds):
    return NOW + timedelta(seconds=seconds)


def after(observed, **changes):
    """What the next look sees, once the decision on this one has been written."""
    return replace(observed, status=Status.model_validate(decide(observed).status.document()), **changes)


def look(observed, **changes):
    return decide(replace(observed, **changes))


def expect(base, changes, phase, action, words):
    decision = look(base, **changes)
    assert (decision.status.phase, decision.action) == (phase, action)
    assert words in decision.status.message
    holding = {condition.type for condition in decision.status.conditions if condition.status == "True"}
    health = holding & {"Ready", "Reconciling", "Stalled"}
    assert holding - health == {"Complete" if phase == "Succeeded" else phase} & {"Complete", "Failed", "Suspended"}
    assert len(health) == 1


def condition(status, kind):
    return next(each for each in status.conditions if each.type == kind)


def training(**changes):
    return TRAINING.model_copy(update=changes)


def ended(outcome, message="words", summary=TRAINING, **details):
    return {"job": ENDED, "summary": summary.after(AttemptEnded(outcome=outcome, message=message, **details))}


def checker(*ending, **changes):
    return {"preflights": (replace(CHECKER, exit=Exit(*ending) if ending else None, **changes),)}


def leaving(pod, **changes):
    return replace(pod, ready=False, deleting=True, grace_ends=at(600), **changes)


def on_dead_node(pod):
    return leaving(pod, node_lost=True)


def restarted(pod, reason="Error", seconds=0):
    return replace(pod, restarts=1, crash=Exit(137, reason, ""), crashed_at=at(seconds))


def passed(observed):
    """Its preflight, if it is waiting for one."""
    if observed.attempt.checked or observed.spec.entrypoint:
        return observed
    done = checker(0, "Completed", "", attempt=str(observed.attempt.number))
    return after(
        replace(observed, cluster=None, pods=(), **done), preflights=(), cluster=observed.cluster, pods=observed.pods
    )


def verdict(outcome="Failed", commit=None, **details):
    message = AttemptSummary(ended=AttemptEnded(outcome=outcome, **details), commit=commit).model_dump_json(
        by_alias=True
    )
    return checker(int(outcome == "Failed"), "Error", message)


def run_up(observed, summary=TRAINING, **world):
    """From an attempt that has just begun until it trains."""
    observed = passed(observed)
    cluster = replace(CLUSTER, attempt=str(observed.attempt.cluster))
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
SLIP = ended("Failed", "cannot import", AttemptSummary(), cause="BadInput")
HELD = after(replace(RESUMED, **SLIP), **GONE)
RECOVERING = after(replace(RUNNING, **ended("Failed", cause="Crashed")))
CHECKING = after(replace(NEW, spec=spec(cluster=GPUS)), preflights=(CHECKER,))
CHECKED = after(replace(CHECKING, **checker(0, "Completed", "")))
