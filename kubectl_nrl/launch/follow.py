"""Follows a run on the cluster until it ends or is stopped."""

import time

from kubectl_nrl.cluster.kubectl import Kubectl, Object, observed_phase
from kubectl_nrl.output import terminal
from kubectl_nrl.output.progress import ProgressView
from nrl_api.errors import UserError
from nrl_api.status import WARNING_TYPES, Phase, Status

_OPERATOR_SECONDS = 20


def follow(kubectl: Kubectl, run: Object, goal: Phase) -> None:
    """Returns once the run has reached `goal`, or succeeded. Any other end is an error."""
    name = run["metadata"]["name"]
    started = time.monotonic()
    warned: set[str] = set()
    try:
        with ProgressView(has_steps=run["spec"].get("mode") != "evaluate") as view:
            for current in kubectl.watch(run):
                if not observed_phase(current):
                    if time.monotonic() - started > _OPERATOR_SECONDS:
                        view.say("Waiting for nrl's operator, which has not answered yet; is it running?")
                    continue
                started = time.monotonic()
                status = Status.model_validate(current["status"])
                view.advance(status.progress)
                view.measured(status.evaluations)
                warnings = {
                    c.type: c.message for c in status.conditions if c.type in WARNING_TYPES and c.status == "True"
                }
                for concern in sorted(warnings.keys() - warned):
                    view.print(f"Warning: {warnings[concern]}")
                warned = set(warnings)
                if status.phase is Phase.SUCCEEDED:
                    view.sum_up(status.progress, status.evaluations)
                if status.phase is Phase.FAILED:
                    raise UserError(*_failure(name, status))
                if status.phase is Phase.SUSPENDED and goal is not Phase.SUSPENDED:
                    raise UserError(f"{name} is stopped, and has not finished: {status.message}")
                view.say(status.message)
                if status.phase in (goal, Phase.SUCCEEDED):
                    return
    except KeyboardInterrupt:
        terminal.note(f"No longer following. {name} goes on; see kubectl nrl status {name}")
        raise


def _failure(name: str, status: Status) -> list[str]:
    what = f"it has {len(status.problems)} problems" if status.problems else status.message
    remedy = [f"{status.diagnosis.cause} {status.diagnosis.remedy}"] if status.diagnosis else []
    return [f"{name} failed: {what} (see kubectl nrl logs {name})", *status.problems, *remedy]
