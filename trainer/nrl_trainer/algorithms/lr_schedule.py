"""The learning rate of a step."""

import math

from nrl_api.spec.training import Training


def learning_rate(training: Training, step: int, steps: int) -> float:
    """Steps count from 1. The ramp ends on the full rate, and the decay would reach its end after the last step."""
    schedule = training.schedule
    rate = training.learning_rate
    if not schedule:
        return rate
    if step <= schedule.warm_up_steps:
        return rate * step / schedule.warm_up_steps
    done = min(1.0, (step - 1 - schedule.warm_up_steps) / max(1, steps - schedule.warm_up_steps))
    left = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule.decay]
    return rate * (schedule.final_share + (1 - schedule.final_share) * left)
