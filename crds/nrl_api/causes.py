"""The causes for which an attempt ends, and the retry budget that each draws on."""

from enum import StrEnum
from typing import Literal

from nrl_api.errors import UserError

Budget = Literal["infrastructure", "application"]


class Cause(StrEnum):
    """Why an attempt ended without finishing. The values appear in the status."""

    PREEMPTED = "Preempted"
    YIELDED = "Yielded"
    KEY_REPLACED = "KeyReplaced"
    HARDWARE_UNAVAILABLE = "HardwareUnavailable"
    NODE_LOST = "NodeLost"
    POD_LOST = "PodLost"
    CRASHED = "Crashed"
    GPU_FAULT = "GpuFault"
    STALLED = "Stalled"
    STORAGE = "Storage"
    CANNOT_SAVE = "CannotSave"
    START_TIMEOUT = "StartTimeout"
    HOST_MEMORY = "OutOfHostMemory"
    GPU_MEMORY = "OutOfGpuMemory"
    NON_FINITE = "NonFiniteLoss"
    EXCEPTION = "Exception"
    BAD_INPUT = "BadInput"
    BAD_SETUP = "BadSetup"
    DEADLINE = "DeadlineExceeded"

    @property
    def free(self) -> bool:
        """Whether the run restarts without using up a retry."""
        return self in (Cause.PREEMPTED, Cause.YIELDED, Cause.KEY_REPLACED, Cause.HARDWARE_UNAVAILABLE)

    @property
    def budget(self) -> Budget | None:
        """The retry budget that it draws on. None if it is free, or will surely repeat and so is not retried."""
        if self.free or self in (Cause.BAD_INPUT, Cause.BAD_SETUP, Cause.CANNOT_SAVE, Cause.DEADLINE):
            return None
        application_causes = (Cause.HOST_MEMORY, Cause.GPU_MEMORY, Cause.NON_FINITE, Cause.EXCEPTION)
        return "application" if self in application_causes else "infrastructure"


class RetryableError(UserError):
    """An error that is shown like any `UserError`, but is worth another attempt."""

    def __init__(self, problem: str, kind: Cause = Cause.EXCEPTION, address: str | None = None) -> None:
        """`address` is that of the pod where it happened."""
        super().__init__(problem)
        self.kind = kind
        self.address = address
