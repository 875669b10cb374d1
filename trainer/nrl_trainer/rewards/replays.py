"""Scores completions again after a fault of the infrastructure, which is never their reward."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rewards.protocol import RewardFailure, RewardInput, RewardResources

log = logging.getLogger(__name__)
# The wait before each replay. A pool has another sandbox at once, while a service's pod takes time to come back.
_DELAY_SECONDS = (0, 0, 1, 2, 4, 8, 15, 30, 30, 30)

Batch = list[RewardInput]  # The completions that are scored together, and so replayed together.
Result = TypeVar("Result")


class InfrastructureError(Exception):
    """A sandbox or a service was lost in every replay."""


def with_replays(
    batches: Sequence[Batch],
    score_all: Callable[[list[Batch]], Sequence[Result | InfrastructureFault]],
    resources: RewardResources,
) -> list[Result | RewardFailure]:
    """Returns each batch's result. Those for which `score_all` gives a fault are scored again, and at last fail."""
    results = list(score_all(list(batches)))
    for delay in _DELAY_SECONDS:
        faulted = [index for index, result in enumerate(results) if isinstance(result, InfrastructureFault)]
        if not faulted:
            break
        count = sum(len(batches[index]) for index in faulted)
        log.warning("A reward scores %d completions again, the first because %s", count, results[faulted[0]])
        resources.replays += count
        time.sleep(delay)
        for index, result in zip(faulted, score_all([batches[index] for index in faulted]), strict=True):
            results[index] = result
    return [_give_up(result) if isinstance(result, InfrastructureFault) else result for result in results]


def _give_up(fault: InfrastructureFault) -> RewardFailure:
    error = InfrastructureError(f"{fault}, also in the last of {len(_DELAY_SECONDS)} replays")
    error.__cause__ = fault
    return RewardFailure.of(error)
