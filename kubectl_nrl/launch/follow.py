"""Follows a run on the cluster until it ends or is stopped."""

import time

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase
from kubectl_nrl.output import results, terminal
from kubectl_nrl.output.progress import ProgressView
from nrl_api.errors import UserError
from nrl_api.status import Phase, Status

_OPERATOR_WARNING_SECONDS = 20


class RunEndedError(UserError):
    """The run that was waited for has failed, or was stopped before it had finished."""


def follow(kubectl: Kubectl, run: Object, goal: Phase) -> None:
    """Shows the run's progress until it has reached `goal`, or succeeded. Any other end is an error."""
    name = run["metadata"]["name"]
    last_observed = time.monotonic()
    shown_warnings: set[str] = set()
    try:
        with ProgressView(has_steps=run["spec"].get("mode") != "evaluate") as view:
            for current in kubectl.watch(run):
                if not observed_phase(current):
                    if time.monotonic() - last_observed > _OPERATOR_WARNING_SECONDS:
                        view.show_message("Waiting for nrl's operator, which has not answered yet; is it running?")
                    continue
                last_observed = time.monotonic()
                status = Status.model_validate(current["status"])
                view.advance(status.progress)
                view.show_evaluations(status.evaluations)
                warnings = results.warnings(status)
                for condition_type in sorted(warnings.keys() - shown_warnings):
                    view.print(f"Warning: {warnings[condition_type]}")
                shown_warnings = set(warnings)
                if status.phase is Phase.SUCCEEDED:
                    view.show_summary(status.progress, status.evaluations)
                is_done = has_reached(name, status, goal)
                view.show_message(status.message)
                if is_done:
                    return
    except KeyboardInterrupt:
        terminal.note(f"No longer following. {name} goes on; see kubectl nrl status {name}")
        raise


def has_reached(name: str, status: Status, goal: Phase) -> bool:
    """Whether the run is at `goal`, has succeeded, or was stopped by its sweep. Any other end is an error."""
    if status.phase is Phase.FAILED:
        raise RunEndedError(*_failure_lines(name, status))
    if status.phase is Phase.SUSPENDED and goal is not Phase.SUSPENDED and not (status.sweep and status.sweep.stopped):
        raise RunEndedError(f"{name} is stopped, and has not finished: {status.message}")
    return status.phase in (goal, Phase.SUCCEEDED, Phase.SUSPENDED)


def _failure_lines(name: str, status: Status) -> list[str]:
    summary = f"it has {len(status.problems)} problems" if status.problems else status.message
    lines = [f"{name} failed: {summary} (see kubectl nrl logs {name})", *status.problems]
    if status.diagnosis:
        lines.append(f"{status.diagnosis.cause} {status.diagnosis.remedy}")
    return lines
