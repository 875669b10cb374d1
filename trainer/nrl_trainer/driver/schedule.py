"""What is due at which step."""

import math
from collections.abc import Mapping

from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver.pass_supervisor import seconds_to_finish
from nrl_trainer.preflight import settings
from nrl_trainer.preflight.run_inputs import RunInputs


class StepSchedule:
    """The run's plan by step. Steps count from 1, and the warm-up's come first."""

    def __init__(self, inputs: RunInputs) -> None:
        self._spec = inputs.spec
        self._inputs = inputs
        self.warm_up_steps = inputs.spec.warm_up_steps
        self._rows_to_draw = None  # Only if the steps draw different numbers of rows, until the epochs are over.
        if inputs.total_steps and inputs.spec.training.epochs and inputs.spec.algorithm.sampling != "all":
            self._rows_to_draw = settings.rows_of_all_epochs(inputs.spec, inputs.data, inputs.buffer)

    def total_steps(self, state: TrainState) -> int:
        """Returns the run's last step. If the epochs decide it, that is an estimate until they are over."""
        steps_taken = state.step - self.warm_up_steps
        if self._rows_to_draw is None or steps_taken <= 0:
            return self._inputs.total_steps
        rows_left = max(0, self._rows_to_draw - state.cursor)
        return state.step + math.ceil(rows_left * steps_taken / state.cursor)

    def is_supervised(self, step: int) -> bool:
        """Whether the step learns from demonstrations or preference pairs, and not from rollouts."""
        data = self._inputs.data
        return bool(data.warm_up and step <= self.warm_up_steps) or bool(data.examples)

    def evaluates(self, state: TrainState) -> bool:
        """Whether the weights of `state` are evaluated. Those at the end of the warm-up always are."""
        evaluation = self._spec.evaluation
        if state.step == 0:
            return evaluation.at_start is not False
        if state.step == self.total_steps(state) and evaluation.at_end is not False:
            return True
        return state.step % evaluation.every_steps == 0 or state.step == self.warm_up_steps

    def evaluates_in_background(self, state: TrainState) -> bool:
        """Whether training goes on during an evaluation of `state`.

        It waits for that of step 0, since no later step could stand in for the baseline if a stop cut that short.
        """
        return self._spec.may_evaluate_in_background and 0 < state.step < self.total_steps(state)

    def is_evaluation_overdue(self, step: int, last_evaluated: int) -> bool:
        """Whether a background evaluation of an earlier step was lost, so that `step` is evaluated in its place."""
        last_due = step - step % self._spec.evaluation.every_steps
        if step >= self.warm_up_steps:
            last_due = max(last_due, self.warm_up_steps)
        return self._spec.may_evaluate_in_background and last_evaluated < last_due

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
