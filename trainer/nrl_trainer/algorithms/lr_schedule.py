"""The learning rate of a step."""

import math

from nrl_api.spec.training import Training


def learning_rate(training: Training, step: int, steps: int) -> float:
    """The learning rate of `step`, which counts from 1, in a run of `steps`.

    The warm-up ends on the full rate, or with `startShare` a step short of it. The decay would reach its end after the
    last step.
    """
    schedule = training.schedule
    peak_lr = training.learning_rate
    if not schedule:
        return peak_lr
    if step <= schedule.warm_up_steps and schedule.start_share is not None:
        progress = (step - 1) / max(1, schedule.warm_up_steps)
        return peak_lr * (schedule.start_share + (1 - schedule.start_share) * progress)
    if step <= schedule.warm_up_steps:
        return peak_lr * step / schedule.warm_up_steps
    decay_steps = max(1, steps - schedule.warm_up_steps)
    progress = min(1.0, (step - 1 - schedule.warm_up_steps) / decay_steps)
    factors = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak_lr * (schedule.final_share + (1 - schedule.final_share) * factors[schedule.decay])
