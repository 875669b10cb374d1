"""How an attempt has ended."""

from dataclasses import dataclass, replace

from nrl_api.causes import Cause
from nrl_api.protocol import known_faults
from nrl_api.protocol.events import AttemptEnded
from nrl_api.redaction.masking import Mask
from nrl_api.status import Outcome
from nrl_operator.policy.pod_state import ContainerExit


@dataclass(frozen=True)
class AttemptResult:
    """An attempt's outcome and its cause. The cause decides whether the run is retried."""

    outcome: Outcome
    cause: Cause | None  # None if it succeeded, or if the user stopped it.
    message: str
    node: str | None = None
    last_lines: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    signature: str | None = None  # The name of a known fault.
    is_adjusted: bool = False  # Whether the trainer has changed a setting, so that the same failure may not recur.

    @classmethod
    def from_report(cls, report: AttemptEnded, node: str | None = None) -> "AttemptResult":
        """Returns the result that the trainer itself has reported."""
        match report.outcome:
            case "Succeeded":
                cause = None
            case "Stopped":  # Unless it was asked to, the trainer stops only when a pod must leave.
                cause = report.cause or Cause.PREEMPTED
            case "Failed":
                cause = report.cause or Cause.EXCEPTION
        return cls(
            outcome=report.outcome,
            cause=cause,
            message=report.message,
            node=node,
            last_lines=tuple(report.last_lines),
            problems=tuple(report.problems),
            signature=report.signature,
            is_adjusted=report.is_adjusted,
        )

    def with_known_fault(self, container_exit: ContainerExit | None) -> "AttemptResult":
        """Returns the result with the cause of the known fault, if any, that a container's last output shows."""
        if not container_exit:
            return self
        fault = known_faults.find(container_exit.message)
        if not fault:
            return self
        lines = Mask().text(container_exit.message).splitlines()
        last_lines = tuple(line for line in lines if line.strip())
        return replace(self, cause=fault.cause, signature=fault.name, last_lines=last_lines)


STOPPED_BEFORE_TRAINING = AttemptResult("Stopped", None, "Stopped before training began")
