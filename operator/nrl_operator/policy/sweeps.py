"""Limits how many runs of a sweep are active at once, and stops those that lose.

Losers are found by asynchronous successive halving (Li et al., 2020). Each run records its own results in its status,
and compares them with what the others have recorded so far. The operator may not edit a spec, so a loser is stopped by
a note in its status, which counts as `spec.suspend`.
"""

import math
from dataclasses import replace

from nrl_api.spec.recovery import Best
from nrl_api.spec.root import Spec
from nrl_api.spec.sweep import StopLosers
from nrl_api.status import SweepScore, SweepStanding
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.peer_state import PeerState
from nrl_operator.policy.spec_changes import resume_count
from nrl_operator.policy.stages import AttemptStage, stage_of
from nrl_operator.policy.updates import updated


def why_waiting(observed: Observed, spec: Spec) -> str | None:
    """Returns the message for a run whose turn has not come. Runs take turns by their age, and then by name."""
    limit = spec.sweep.max_running if spec.sweep else None
    if not limit:
        return None
    own_place = (observed.created_at, observed.owner.name)
    others = _others(observed)
    active = sum(peer.is_active for peer in others)
    ahead = sum(peer.awaits_its_turn and (peer.created_at, peer.name) < own_place for peer in others)
    if active + ahead < limit:
        return None
    return f"Waiting for its turn in the sweep {observed.sweep}, which runs {limit} at a time; {ahead} wait before it"


def with_standing(observed: Observed) -> Observed:
    """Returns the same observation with the run's new results recorded, and suspended if it has lost."""
    spec = observed.spec
    if not spec or (observed.status.phase and observed.status.phase.ended):
        return observed
    rule = spec.sweep.stop_losers if spec.sweep else None
    standing = observed.status.sweep or SweepStanding()
    if standing.stopped and resume_count(spec) > (standing.stopped_at_count or 0):
        standing = updated(standing, stopped=None)
    if rule and (criterion := Best.of_evaluations(spec.document())):
        standing = updated(standing, scores=_scores(observed, spec, rule, criterion))
        may_stop = standing.stopped_at_count is None and standing.scores and _has_steps_left(observed)
        if may_stop and (reason := _why_lost(standing.scores[-1], _others(observed), rule, criterion)):
            standing = updated(standing, stopped=reason, stopped_at_count=resume_count(spec))

    if standing == SweepStanding() and not observed.status.sweep:
        return observed
    observed = observed.with_status(sweep=standing)
    return replace(observed, spec=spec.model_copy(update={"suspend": True})) if standing.stopped else observed


def _others(observed: Observed) -> list[PeerState]:
    return [peer for peer in observed.peers if observed.sweep and peer.sweep == observed.sweep]


def _scores(observed: Observed, spec: Spec, rule: StopLosers, criterion: Best) -> list[SweepScore]:
    """Returns the results so far. They are recorded as they come, since a status keeps only the latest evaluations."""
    summary = observed.summary
    evaluations = observed.status.evaluations if not summary or summary.evaluations is None else summary.evaluations
    last_evaluated = max((evaluation.step for evaluation in evaluations), default=0)
    recorded = observed.status.sweep.scores if observed.status.sweep else []
    values = {score.step: score.value for score in recorded if score.step <= last_evaluated}  # It may have gone back.
    for step in rule.at_steps:
        due = (evaluation for evaluation in evaluations if step <= evaluation.step < step + spec.evaluation.every_steps)
        evaluation = next(due, None)
        if evaluation and criterion.metric in evaluation.metrics:
            values[step] = evaluation.metrics[criterion.metric]
    return [SweepScore(step=step, value=values[step]) for step in sorted(values) if step in rule.at_steps]


def _has_steps_left(observed: Observed) -> bool:
    """Whether the run trains just now, and has not taken its last step."""
    attempt = observed.open_attempt
    progress = (observed.summary and observed.summary.progress) or observed.status.progress
    is_training = attempt is not None and stage_of(attempt) is AttemptStage.TRAINING
    return is_training and progress is not None and progress.step != progress.total_steps


def _why_lost(score: SweepScore, others: list[PeerState], rule: StopLosers, criterion: Best) -> str | None:
    rivals = [peer.scores[score.step] for peer in others if score.step in peer.scores]
    better = sum(criterion.sign * value > criterion.sign * score.value for value in rivals)
    compared = len(rivals) + 1
    kept = max(1, math.ceil(round(compared * rule.keep_share, 6)))  # Unrounded, 25 × 0.28 would be just over 7.
    if better < kept:
        return None
    return (
        f"Stopped by its sweep: at step {score.step}, its {criterion.metric} of {score.value:g} is in place "
        f"{better + 1} of {compared}"
    )
