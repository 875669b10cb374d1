"""The life of a run, as a pure function."""

import hashlib
import json
from dataclasses import replace

from nrl_api.errors import one_line
from nrl_api.spec import Spec
from nrl_api.status import Attempt, Head, Outcome, Phase
from nrl_operator import preflight
from nrl_operator.ending import ending
from nrl_operator.finalize import finalize
from nrl_operator.observed import Action, Decision, JobPhase, Observed
from nrl_operator.waiting import waiting_for

POLL_SECONDS = 2.0
WAIT_SECONDS = 5.0
_PHASE_AFTER = {"Succeeded": Phase.SUCCEEDED, "Failed": Phase.FAILED, "Stopped": Phase.SUSPENDING}


def decide(observed: Observed) -> Decision:
    decision = _next(observed)
    if not decision.action and preflight.has_leftovers(observed, decision.status):
        return replace(decision, action=Action.DELETE_PREFLIGHTS, requeue_seconds=POLL_SECONDS)
    return decision


def _next(observed: Observed) -> Decision:
    spec, attempt, status = observed.spec, observed.attempt, observed.status
    if status.phase and status.phase.ended:
        return Decision(status.model_copy(update={"observed_generation": observed.generation}), _tear_down(observed))
    if attempt and attempt.head:
        return _running(observed, attempt)
    if isinstance(spec, str):
        if status.checkpoints and not attempt:
            return Decision(finalize(observed, Phase.SUSPENDED, f"Could not resume: {spec}"), _tear_down(observed))
        return _refused(observed, spec)
    return _starting(observed, spec, attempt) if attempt else _between_attempts(observed, spec)


def spec_hash(spec: Spec) -> str:
    """Leaves defaults out, so that a new field in a new operator disturbs no live run."""
    chosen = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"suspend"})
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:16]


def _between_attempts(observed: Observed, spec: Spec) -> Decision:
    status = observed.status
    last = status.attempts[-1] if status.attempts else None
    obstacles = "; ".join(spec.cluster_obstacles())
    failed = (
        last.message if last and last.outcome == "Failed" and last.ended_generation == observed.generation else None
    )
    if observed.own_cluster or observed.pods:
        phase = Phase.SUSPENDING if spec.suspend or failed else Phase.PENDING
        return Decision(finalize(observed, phase, "Waiting for the old pods to go"), _tear_down(observed), WAIT_SECONDS)
    if spec.suspend:
        message = last.message if last else None
        return Decision(finalize(observed, Phase.SUSPENDED, message or "Created with spec.suspend"))
    if failed or (obstacles and status.checkpoints):
        message = f"Could not resume: {failed or obstacles}. Stop the run, mend it, and resume it"
        return Decision(finalize(observed, Phase.SUSPENDED, message))
    if obstacles:
        return _refused(observed, obstacles)
    attempt = Attempt(
        number=last.number + 1 if last else 1,
        spec_hash=spec_hash(spec),
        started_at=observed.now,
        resumed_from=status.checkpoints[0].step if status.checkpoints else None,
    )
    if preflight.needed(spec):
        status = finalize(observed, Phase.PENDING, preflight.CHECKING, attempt)
        return Decision(status, Action.CREATE_PREFLIGHT, WAIT_SECONDS)
    return _create_cluster(observed, attempt)


def _create_cluster(observed: Observed, attempt: Attempt) -> Decision:
    status = finalize(observed, Phase.PENDING, "Creating the Ray cluster", attempt)
    return Decision(status, Action.CREATE_CLUSTER, WAIT_SECONDS)


def _checking(observed: Observed, attempt: Attempt) -> Decision:
    pod = observed.preflight
    if not pod:
        return _try_again(observed, Action.CREATE_PREFLIGHT)
    if not pod.exit:
        lost = Action.DELETE_PREFLIGHTS if pod.gone and not pod.deleting else None  # Evicted: that is no verdict.
        return Decision(finalize(observed, Phase.PENDING, preflight.waiting(pod, observed.warning)), lost, WAIT_SECONDS)
    if pod.exit.code != 0:
        return _end(observed, attempt, "Failed", preflight.failure(pod.exit))
    return _create_cluster(observed, attempt.model_copy(update={"checked": True}))


def _try_again(observed: Observed, action: Action) -> Decision:
    """Without a new refusal the message stays, or each try would wipe out the reason why the last one failed."""
    message = observed.refusal.message if observed.refusal else observed.status.message or ""
    return Decision(finalize(observed, Phase.PENDING, message), action, WAIT_SECONDS)


def _starting(observed: Observed, spec: Spec, attempt: Attempt) -> Decision:
    cluster, refusal = observed.own_cluster, observed.refusal
    if _told_to_stop(observed, attempt):
        return _end(observed, attempt, "Stopped", "Stopped before training began")
    if refusal and refusal.permanent:
        return _refused(observed, refusal.message)
    if preflight.needed(spec) and not attempt.checked:
        return _checking(observed, attempt)
    if not cluster:
        return _try_again(observed, Action.CREATE_CLUSTER)
    if cluster.deleting or cluster.attempt != str(attempt.number):
        status = finalize(observed, Phase.PENDING, "Waiting for the old pods to go")
        return Decision(status, _tear_down(observed), WAIT_SECONDS)
    if waiting := waiting_for(observed, spec):
        return Decision(finalize(observed, *waiting), None, WAIT_SECONDS)
    head = next(pod for pod in observed.pods if pod.role == "head" and pod.ready)
    attempt = attempt.model_copy(update={"head": Head(uid=head.uid, restarts=head.restarts)})
    return Decision(finalize(observed, Phase.STARTING, "Submitting the job", attempt), Action.SUBMIT, POLL_SECONDS)


def _running(observed: Observed, attempt: Attempt) -> Decision:
    job, summary, status = observed.job, observed.summary, observed.status
    if job.phase in (JobPhase.ACTIVE, JobPhase.ENDED):
        attempt = attempt.model_copy(update={"submitted": True})
    if not attempt.stop_requested_at and _told_to_stop(observed, attempt):
        attempt = attempt.model_copy(update={"stop_requested_at": observed.now})
    if result := ending(observed, attempt):
        return _end(observed, attempt, *result)

    phase, message, action = status.phase or Phase.STARTING, status.message or "", None
    if attempt.stop_requested_at:
        phase, message, action = Phase.SUSPENDING, "Finishing the step and saving a checkpoint", Action.REQUEST_STOP
    elif job.phase is JobPhase.MISSING or observed.refusal:
        message, action = observed.refusal.message if observed.refusal else message, Action.SUBMIT
    elif job.phase is JobPhase.UNKNOWN and not (summary and summary.message):
        message = f"Waiting for the head pod to answer the operator: {job.message}"
    elif summary and summary.message:
        phase, message = Phase.RUNNING if summary.progress else Phase.STARTING, summary.message
    return Decision(finalize(observed, phase, message, attempt), action, POLL_SECONDS)


def _told_to_stop(observed: Observed, attempt: Attempt) -> bool:
    """A changed spec means that the run was stopped, edited and resumed between two looks."""
    spec = observed.spec
    return isinstance(spec, Spec) and (spec.suspend or spec_hash(spec) != attempt.spec_hash)


def _refused(observed: Observed, message: str) -> Decision:
    if observed.attempt:
        return _end(observed, observed.attempt, "Failed", message)
    return Decision(finalize(observed, Phase.FAILED, message), _tear_down(observed))


def _end(observed: Observed, attempt: Attempt, outcome: Outcome, message: str) -> Decision:
    phase = _PHASE_AFTER[outcome]
    if outcome == "Failed" and attempt.head:
        # Ray only says that an actor died; the pod says why. One that never started is a replacement.
        causes = [f"{p.name}: {p.problem}" for p in observed.pods if p.role != "head" and p.started and p.problem]
        message = ". ".join([*causes[:1], message])
    if outcome == "Failed" and _took_no_step_since_resuming(observed, attempt):
        phase = Phase.SUSPENDING  # A slip in an edit must not strand the checkpoints in a run that cannot change.
    facts = {"ended_at": observed.now, "ended_generation": observed.generation, "message": one_line(message)}
    ended = attempt.model_copy(update=facts | {"outcome": outcome})
    return Decision(finalize(observed, phase, message, ended), _tear_down(observed), POLL_SECONDS)


def _took_no_step_since_resuming(observed: Observed, attempt: Attempt) -> bool:
    known = observed.status.progress if observed.status.phase is Phase.RUNNING else None
    progress = observed.summary.progress if observed.summary else known
    return attempt.resumed_from is not None and (not progress or progress.step <= attempt.resumed_from)


def _tear_down(observed: Observed) -> Action | None:
    cluster = observed.own_cluster
    return Action.DELETE_CLUSTER if cluster and not cluster.deleting else None
