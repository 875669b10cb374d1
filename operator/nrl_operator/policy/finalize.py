"""The one place where a status is put together."""

from nrl_api.causes import Cause
from nrl_api.errors import one_line
from nrl_api.protocol import known_faults
from nrl_api.protocol.progress import first_and_latest
from nrl_api.spec.root import Spec
from nrl_api.status import (
    MAX_ATTEMPTS,
    MAX_CHECKPOINTS,
    MAX_PAUSES,
    MAX_TAIL_LINES,
    WARNING_TYPES,
    Attempt,
    Condition,
    Diagnosis,
    Logs,
    Phase,
    Status,
)
from nrl_api.storage.run_directory import log_path
from nrl_operator.policy import cluster_reuse, usage
from nrl_operator.policy.observed import Observed

_CONDITIONS = {
    "Complete": {Phase.SUCCEEDED},
    "Failed": {Phase.FAILED},
    "Suspended": {Phase.SUSPENDED},
    # kstatus's. As with a Job, a run that trains is healthy, and so is one that was told to stop.
    "Ready": {Phase.RUNNING, Phase.SUCCEEDED, Phase.SUSPENDED},
    "Reconciling": {Phase.PENDING, Phase.QUEUED, Phase.STARTING, Phase.RECOVERING, Phase.SUSPENDING},
    "Stalled": {Phase.FAILED},
}


def finalize(
    observed: Observed, phase: Phase, message: str, attempt: Attempt | None = None, cause: Cause | None = None
) -> Status:
    """`attempt` takes the place of the one with its number. `cause` says why the run has failed, if it has."""
    old = observed.status
    summary = observed.summary
    has_ttl = isinstance(observed.spec, Spec) and observed.spec.ttl_seconds_after_finished is not None
    if phase.ended and has_ttl and observed.applied_by:
        message += f". It stays despite its TTL, since {observed.applied_by} would create it again"
    message = one_line(message)
    attempts = list({each.number: each for each in [*old.attempts, *filter(None, [attempt])]}.values())
    if phase in (Phase.PENDING, Phase.STARTING) and attempts and attempts[-1].restart and not attempts[-1].outcome:
        phase = Phase.RECOVERING
    progress = old.progress
    checkpoints = old.checkpoints
    answer = old.save_answer
    logs = old.logs
    directory = old.run_directory or observed.run_directory
    verdict = observed.preflight.exit.verdict if observed.preflight and observed.preflight.exit else None
    wrote_a_log = verdict and verdict.ended and verdict.ended.outcome == "Failed" and not observed.checks_image
    if attempt and (attempt.head or wrote_a_log):
        path = log_path(directory, attempt.number)
        tail = summary.tail if summary else logs.tail if logs and logs.path == path else []
        logs = Logs(path=path, tail=[line[:400] for line in tail[-MAX_TAIL_LINES:]])
    if summary:
        progress = summary.progress or progress
        answer = summary.save_answer or answer
        checkpoints = checkpoints if summary.checkpoints is None else summary.checkpoints[:MAX_CHECKPOINTS]
    if progress and phase is not Phase.RUNNING:
        progress = progress.model_copy(update={"seconds_left": None})
    # Each preflight replaces the estimate. The driver's serves a run that took over its pods, and so had none.
    estimate = verdict.memory_estimate if verdict else old.memory_estimate or (summary and summary.memory_estimate)
    disk_estimate = verdict.disk_estimate if verdict else old.disk_estimate or (summary and summary.disk_estimate)
    evaluations = summary.evaluations if summary else None
    has_rollout_pods = isinstance(observed.spec, Spec) and observed.spec.cluster.rollout and not phase.ended
    status = Status(
        phase=phase,
        message=message,
        problems=old.problems if attempts and attempts[-1].outcome else [],
        diagnosis=_diagnosis(attempts),
        paused=summary.paused[:MAX_PAUSES] if summary and attempts and not attempts[-1].outcome else [],
        observed_generation=observed.generation,
        conditions=_conditions(observed, phase, message, cause),
        progress=progress,
        evaluations=first_and_latest(old.evaluations if evaluations is None else evaluations),
        run_directory=directory if logs else None,
        checkpoints=checkpoints,
        save_answer=answer,
        logs=logs,
        profile=observed.profile,
        memory_estimate=estimate,
        disk_estimate=disk_estimate,
        cluster_id=observed.cluster_id,
        queue=observed.queue,
        reader=observed.site.reader,
        attempts=attempts[-MAX_ATTEMPTS:],
        retries=old.retries,
        avoided_nodes=[] if phase is Phase.SUSPENDED else old.avoided_nodes,
        rollout_pods=sum(pod.role == "rollout" and pod.ready for pod in observed.pods) if has_rollout_pods else None,
        commit=next((each.commit for each in (summary, verdict) if each and each.commit), old.commit),
        pod_uid=observed.owner.inherited,
    )
    status = status.model_copy(update={"kept_cluster": cluster_reuse.kept(observed, status)})
    return status.model_copy(update={"usage": usage.account(observed, status)})


def _diagnosis(attempts: list[Attempt]) -> Diagnosis | None:
    last = next((attempt for attempt in reversed(attempts) if attempt.outcome or attempt.training_at), None)
    signature = known_faults.by_name(last.signature) if last else None
    return signature.diagnosis if signature else None


def _conditions(observed: Observed, phase: Phase, message: str, cause: Cause | None) -> list[Condition]:
    concerns = {old.type: old.message for old in observed.status.conditions}
    concerns |= observed.summary.concerns if observed.summary else {}
    reason = cause if cause and phase is Phase.FAILED else phase
    holds = {kind: phase in phases for kind, phases in _CONDITIONS.items()}
    if phase is Phase.SUSPENDED and not (isinstance(observed.spec, Spec) and observed.spec.suspend):
        holds |= {"Ready": False, "Stalled": True}  # It could not resume.
    return [
        *(_condition(observed, kind, true, reason.value, message) for kind, true in holds.items()),
        *(_condition(observed, kind, bool(concerns.get(kind)), kind, concerns.get(kind, "")) for kind in WARNING_TYPES),
    ]


def _condition(observed: Observed, kind: str, holds: bool, reason: str, message: str) -> Condition:
    same = (old for old in observed.status.conditions if old.type == kind and (old.status == "True") == holds)
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason if holds else f"Not{kind}",
        message=one_line(message) if holds else "",
        last_transition_time=next((old.last_transition_time for old in same), observed.now),
    )
