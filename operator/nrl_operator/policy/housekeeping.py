"""Actions that may be due at any stage of a run. A reconcile executes one action, so they have an order."""

from dataclasses import replace

from nrl_operator.policy import autoscaling, preflight, scaling, services
from nrl_operator.policy.actions import (
    Action,
    DeleteCluster,
    DeletePreflights,
    ForceDeletePods,
    RequestSave,
    RestoreToken,
    VacateNodes,
)
from nrl_operator.policy.decision import POLL, Decision
from nrl_operator.policy.observed import Observed


def add_to(decision: Decision, observed: Observed) -> Decision:
    """Returns the decision with the most pressing action. One that is displaced comes up again next time."""
    if urgent := _urgent_action(decision, observed):
        return replace(decision, action=urgent, requeue=POLL)
    if decision.action is None and preflight.has_leftovers(observed, decision.status):
        return replace(decision, action=DeletePreflights(observed.preflights), requeue=POLL)

    decided = replace(observed, status=decision.status)
    match decision.action:
        case None:
            action = _scale_action(decided) or services.sync_action(decided) or _restore_token_action(decided)
            return replace(decision, action=action)
        case RequestSave():
            # A save is requested until it is done, which may take the very replicas that are being added.
            return replace(decision, action=_scale_action(decided) or decision.action)
        case _:
            return decision


def _scale_action(observed: Observed) -> Action | None:
    return scaling.scale_action(observed) or autoscaling.scale_action(observed)


def _urgent_action(decision: Decision, observed: Observed) -> Action | None:
    """Returns an action that goes before whatever the attempt's stage has asked for."""
    released = observed.released_cluster
    if released and not decision.status.pod_uid:  # The run cannot use it, and it holds the name.
        return DeleteCluster(released.uid)

    pods = observed.pods + observed.preflights
    if stuck := tuple(pod for pod in pods if pod.is_stuck_terminating(observed.now)):
        return ForceDeletePods(stuck)  # KubeRay replaces no pod that still exists.
    if under_notice := tuple(pod for pod in pods if not pod.gone and observed.node_notice(pod)):
        return VacateNodes(under_notice)  # Karpenter would not evict them, since they ask not to be disrupted.
    return None


def _restore_token_action(observed: Observed) -> RestoreToken | None:
    """Returns that action if a pod cannot start because someone has deleted the run's Secret."""
    not_found = f'secret "{observed.token_secret}" not found'
    if observed.open_attempt and any(not_found in (pod.problem or "") for pod in observed.pods):
        return RestoreToken()
    return None
