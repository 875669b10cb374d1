"""What `decide` returns."""

from dataclasses import dataclass

from nrl_api.status import Status
from nrl_operator.policy.actions import Action, SyncSandboxes


@dataclass(frozen=True)
class Requeue:
    """When to reconcile the run again, unless an event comes first."""

    seconds: float
    routine: bool = False  # Whether it is mere polling, which the controller slows down when there are many runs.


IMMEDIATELY = Requeue(0)
POLL = Requeue(2.0, routine=True)
SLOW_POLL = Requeue(5.0, routine=True)
QUIET_POLL = Requeue(10.0, routine=True)  # For a run that trains, since its head reports any change at once.


@dataclass(frozen=True)
class Decision:
    """The status to write, the action to execute after that, and when to reconcile again."""

    status: Status
    action: Action | None = None
    requeue: Requeue | None = None
    # It goes beside `action`, since either may repeat for long: a save that is requested may wait for a sandbox.
    sandboxes: SyncSandboxes | None = None
