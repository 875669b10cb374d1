"""Follows the ranks' passes for one step or evaluation, and decides when a stop gives them up."""

from dataclasses import dataclass, field

from nrl_api.spec.recovery import Checkpoints
from nrl_trainer.actors.train_group import ModelPass
from nrl_trainer.debugging import CLOCK
from nrl_trainer.driver.watchdog import Watchdog


def seconds_to_finish(rules: Checkpoints) -> float:
    """How long a step may go on learning after a stop. The rest of the grace period is for saving."""
    return rules.grace_period_seconds / 4


@dataclass
class PassSupervisor:
    watch: Watchdog
    seconds_after_stop: float = 0  # Work that ends this soon is finished.
    has_checkpoint: bool = False  # Whether one holds the state that the ranks began with, or soon will.
    passes: list[ModelPass] = field(default_factory=list)  # Those that have ended.

    @property
    def has_updated(self) -> bool:
        """Whether the ranks no longer hold the state that they began with."""
        return any(finished.updates for finished in self.passes)

    def advanced(self) -> None:
        self.watch.advance()

    def ended(self, finished: ModelPass) -> None:
        self.passes.append(finished)
        self.watch.advance()

    def should_abandon(self, seconds_left: float) -> bool:
        if self.watch.stop_time is None:
            return False
        if self.has_updated and not self.has_checkpoint:
            return False  # Only the end of the step gives a state that can be saved again.
        return CLOCK.now() + seconds_left >= self.watch.stop_time + self.seconds_after_stop
