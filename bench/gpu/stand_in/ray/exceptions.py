"""The errors of Ray that the trainer catches."""


class RayError(Exception):
    """The base of Ray's errors."""


class RayActorError(RayError):
    """The actor's process has ended."""


class ActorUnschedulableError(RayError):
    """The trainer catches it, and the stand-in never raises it."""


class OutOfMemoryError(RayError):
    """The trainer catches it, and the stand-in never raises it."""


class RayTaskError(RayError):
    """What an actor raised, with the actor's traceback as its text."""

    def __init__(self, trace: str, cause: Exception) -> None:
        self.args = (trace,)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[0])

    @classmethod
    def of(cls, trace: str, cause: Exception) -> "RayTaskError":
        """As in Ray, it is also an instance of the cause's class, where Python allows that."""
        try:
            error: RayTaskError = type(f"RayTaskError({type(cause).__name__})", (cls, type(cause)), {})(trace, cause)
        except TypeError:
            return cls(trace, cause)
        return error
