"""The one protocol by which rollouts are requested, for single turns, episodes and evaluation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from nrl_trainer.experience import Group, Prompt
from nrl_trainer.samples import SamplingFilter, derive_seed


@dataclass(frozen=True, eq=False)
class RolloutRequest:
    """A request for a group of episodes for each prompt. It is known by its identity."""

    prompts: Sequence[Prompt]
    group_size: int
    seed: tuple[object, ...]  # With the row and the episode's number, it fixes all that is random.
    temperature: float | None = None  # None is `rollout.temperature`.
    min_group_size: int = 1  # A group with fewer scored episodes is left out.
    eval_filter: SamplingFilter | None = None  # An evaluation's, in place of `rollout.topP` and `rollout.topK`.
    max_new_tokens: int | None = None  # None is `rollout.maxNewTokens`.
    streams: bool = False  # Whether its groups are taken one by one, with `poll_groups`.

    @property
    def is_evaluation(self) -> bool:
        return self.eval_filter is not None

    @property
    def rotation(self) -> int:
        """A number that varies which engine gets which prompt, and that is the same after a resume."""
        return derive_seed(*self.seed)


@dataclass(frozen=True)
class RolloutProgress:
    """What has come of a request so far."""

    groups: list[Group] | None  # None until all are there. They lack the episodes that failed.
    advanced: bool = True  # Whether any work has ended since the last poll, so that the run is not stalled.
    num_replays: int = 0  # With the groups: how often an episode began again after a fault of the infrastructure.


@dataclass(frozen=True)
class FinishedGroup:
    """The episodes of one of a request's prompts, without those that failed."""

    request: RolloutRequest
    row: int
    group: Group


@dataclass(frozen=True)
class StreamProgress:
    """What has come of some requests since the last poll. The other fields are those of `RolloutProgress`."""

    groups: list[FinishedGroup]
    advanced: bool
    num_replays: int = 0


class Sampler(Protocol):
    """Turns prompts into episodes, with the engines' help."""

    def submit(self, request: RolloutRequest) -> None:
        """Takes a request, and returns at once. Several may be under way."""

    def poll(self, request: RolloutRequest) -> RolloutProgress:
        """Works on a request for a fraction of a second. Once it has returned the groups, it forgets the request."""

    def poll_groups(self, requests: Sequence[RolloutRequest], seconds: float) -> StreamProgress:
        """Works on requests that stream, the earliest first, for up to about `seconds`. It returns each group once."""

    def close(self) -> None:
        """Gives up all requests, without waiting."""
