"""What is due at which step."""

from collections.abc import Mapping

from nrl_trainer.driver.pass_supervisor import seconds_to_finish
from nrl_trainer.preflight.run_inputs import RunInputs


class StepSchedule:
    """The run's plan by step. Steps count from 1, and the warm-up's come first."""

    def __init__(self, inputs: RunInputs) -> None:
        self._spec = inputs.spec
        self._inputs = inputs
        self.warm_up_steps = inputs.spec.warm_up.steps if inputs.spec.warm_up else 0

    def is_supervised(self, step: int) -> bool:
        """Whether the step learns from demonstrations or preference pairs, and not from rollouts."""
        data = self._inputs.data
        return bool(data.warm_up and step <= self.warm_up_steps) or bool(data.examples)

    def evaluates(self, step: int) -> bool:
        """Whether the weights after `step` are evaluated. Those at the end of the warm-up and of the run always are."""
        return step % self._spec.evaluation.every_steps == 0 or step in (self.warm_up_steps, self._inputs.total_steps)

    def next_step_needs_checkpoint(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Whether `step`, which had these metrics, must be saved so that a stop can abort the step after it.

        A long step that has applied the first of several updates can only fall back on a checkpoint.
        """
        algorithm = self._spec.algorithm
        has_several_updates = algorithm.has_critic or algorithm.updates.passes * algorithm.updates.mini_batches > 1
        if not has_several_updates or step < self.warm_up_steps:
            return False
        if step == self.warm_up_steps:
            return True  # The warm-up does not tell how long the steps after it take.
        return metrics["learnSeconds"] > seconds_to_finish(self._spec.checkpoints)
