"""Follows the train workers' passes in one step or evaluation, and decides when a stop aborts them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nrl_api.spec.recovery import Checkpoints
from nrl_trainer.actors.train_group import ModelPass
from nrl_trainer.debugging import CLOCK
from nrl_trainer.driver.watchdog import Watchdog


def seconds_to_finish(settings: Checkpoints) -> float:
    """Returns how long a step may go on learning after a stop. The rest of the grace period is for saving."""
    return settings.grace_period_seconds / 4


@dataclass
class PassSupervisor:
    """The `PassObserver` of a run. It also tells the watchdog of each micro-batch, so that a long pass is no stall."""

    watchdog: Watchdog
    seconds_after_stop: float = 0  # Work that ends this soon after a stop is finished.
    has_checkpoint: bool = False  # Whether one holds the state that the workers began with, or soon will.
    background_work: Callable[[], None] | None = None  # What the driver does while it waits for the workers.
    passes: list[ModelPass] = field(default_factory=list)  # Those that have ended.

    @property
    def has_updated(self) -> bool:
        """Whether the workers no longer hold the state that they began with."""
        return any(model_pass.updated for model_pass in self.passes)

    def on_wait(self) -> None:
        if self.background_work:
            self.background_work()

    def on_micro_batch(self) -> None:
        self.watchdog.advance()

    def on_pass_end(self, model_pass: ModelPass) -> None:
        self.passes.append(model_pass)
        self.watchdog.advance()

    def should_abort(self, seconds_left: float) -> bool:
        if self.watchdog.stop_time is None:
            return False
        if self.has_updated and not self.has_checkpoint:
            return False  # Only the end of the step gives a state that can be saved again.
        return CLOCK.now() + seconds_left >= self.watchdog.stop_time + self.seconds_after_stop
