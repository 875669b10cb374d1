"""All engines as one source of replies. What an engine owed when it left goes to the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError

from nrl_api.causes import Cause
from nrl_api.events import Ended
from nrl_trainer import diagnosis
from nrl_trainer.samples import Reply, Request

_WAIT_SECONDS = 0.25
Group = Sequence[Request]


@dataclass(eq=False)
class _Share:
    batch: int
    groups: dict[int, Group]  # By their places in the batch.
    replica: Any = None
    ticket: Any = None
    question: Any = None
    finished: int = 0


class Rollouts:
    def __init__(self, replicas: list[Any], *, replaceable: bool = False) -> None:
        """Unless they are `replaceable`, the loss of one is an error."""
        self.replicas, self._replaceable = replicas, replaceable
        self.failures: dict[int, Ended] = {}  # Of dropped replicas, by their ids.
        self._shares: list[_Share] = []
        self._tickets, self._batches = count(), count(1)

    def new_batch(self) -> int:
        return next(self._batches)

    def submit(self, batch: int, groups: Sequence[Group]) -> None:
        self._shares.append(_Share(batch, dict(enumerate(groups))))
        self._deal()

    def collect(self, batch: int, meanwhile: Callable[[bool], None] = lambda _: None) -> list[list[Reply]]:
        """Calls `meanwhile` several times a second, with whether a reply has ended since the last call."""
        replies: dict[int, list[Reply]] = {}
        while owed := [share for share in self._shares if share.batch == batch]:
            for share in owed:
                if share.replica and not share.question:
                    share.question = share.replica.collect.remote(share.ticket, _WAIT_SECONDS)
            asked = {share.question: share for share in owed if share.question}
            answers = ray.wait(list(asked), num_returns=len(asked), timeout=_WAIT_SECONDS)[0] if asked else []
            advanced = [self._hear(asked[answer], replies) for answer in answers if asked[answer] in self._shares]
            if any(share.batch == batch for share in self._shares):
                meanwhile(any(advanced))
                self._deal()
        return [replies[place] for place in sorted(replies)]

    def drop(self, replica: Any) -> None:
        self.replicas = [each for each in self.replicas if each is not replica]
        self._shares = [_Share(each.batch, each.groups) if each.replica is replica else each for each in self._shares]

    def _hear(self, share: _Share, replies: dict[int, list[Reply]]) -> bool:
        question, share.question = share.question, None
        try:
            answer: list[Reply] | int = ray.get(question)
        except RayError as error:
            failure = diagnosis.describe(error)
            if not self._replaceable or failure.cause is Cause.GPU_FAULT:  # Another engine would get the same GPU.
                raise
            self.failures[id(share.replica)] = failure
            self.drop(share.replica)
            return False
        if isinstance(answer, int):
            before, share.finished = share.finished, answer
            return answer > before
        stream = iter(answer)
        replies |= {place: [next(stream) for _ in group] for place, group in share.groups.items()}
        self._shares.remove(share)
        return True

    def _deal(self) -> None:
        homeless = [share for share in self._shares if not share.replica] if self.replicas else []
        for old in homeless:
            self._shares.remove(old)
            homes = spread([len(group[0].prompt) for group in old.groups.values()], len(self.replicas), old.batch)
            for home, replica in enumerate(self.replicas):
                if groups := {
                    at: group for (at, group), to in zip(old.groups.items(), homes, strict=True) if to == home
                }:
                    requests = [request for group in groups.values() for request in group]
                    # By way of its result, an error in the call comes to whoever collects.
                    ticket = replica.submit.remote(next(self._tickets), requests)
                    self._shares.append(_Share(old.batch, groups, replica, ticket))


def spread(lengths: Sequence[int], replicas: int, turn: int) -> list[int]:
    """The replica for each prompt. A group stays whole, so that its prompt is read once.

    Replies cost most and their lengths are not known, so the counts are evened out first, and then the prompts' tokens.
    Who gets what is left over changes with `turn`.
    """
    homes, loads = [0] * len(lengths), [(0, 0)] * replicas
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        homes[index] = home = min(range(replicas), key=lambda at: (loads[at], (at - turn * len(lengths)) % replicas))
        loads[home] = (loads[home][0] + 1, loads[home][1] + lengths[index])
    return homes
