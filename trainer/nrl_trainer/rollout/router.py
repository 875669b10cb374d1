"""All engines as one source of replies. What an engine owed when it left goes to the others."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError

from nrl_api.causes import Cause
from nrl_api.protocol.events import AttemptEnded
from nrl_trainer import failures
from nrl_trainer.samples import Completion, Request

_WAIT_SECONDS = 0.25
_EXCHANGE_SECONDS = 0.02  # A replica takes one call at a time, so a new request may wait this long.
Group = Sequence[Request]


@dataclass(eq=False)
class _Share:
    batch: int
    groups: dict[int, Group]  # By their places in the batch.
    turn: int
    replica: Any = None
    ticket: Any = None
    question: Any = None
    finished: int = 0


@dataclass(eq=False)
class _Channel:
    """To a replica, for requests that belong to no batch."""

    replica: Any
    owed: dict[int, Request] = field(default_factory=dict)
    questions: list[Any] = field(default_factory=list)


class EngineRouter:
    def __init__(self, replicas: list[Any], *, replaceable: bool = False) -> None:
        """Unless they are `replaceable`, the loss of one is an error."""
        self.replicas = replicas
        self._replaceable = replaceable
        self.failures: dict[int, AttemptEnded] = {}  # Of dropped replicas, by their ids.
        self._shares: list[_Share] = []
        self._channels: dict[int, _Channel] = {}  # By the ids of their replicas.
        self._unsent: dict[int, Request] = {}
        self._tickets = count()
        self._batches = count(1)

    def new_batch(self) -> int:
        return next(self._batches)

    def submit(self, batch: int, groups: Sequence[Group], turn: int = 0) -> None:
        """`turn` is as for `spread`. A batch's number would not do, since it begins anew after a resume."""
        self._shares.append(_Share(batch, dict(enumerate(groups)), turn))
        self._deal()

    def collect(self, batch: int, meanwhile: Callable[[bool], None] = lambda _: None) -> list[list[Completion]]:
        """Calls `meanwhile` several times a second, with whether a reply has ended since the last call."""
        replies: dict[int, list[Completion]] = {}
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

    def send(self, request: Request) -> int:
        """Outside any batch. A `group` always goes to one engine, whose cache has its earlier turns."""
        key = next(self._tickets)
        self._unsent[key] = request
        return key

    def flush(self, *, eagerly: bool = True) -> None:
        """Passes on what was sent. Unless `eagerly`, it gathers for a replica that has yet to answer."""
        for home, replica in enumerate(self.replicas):
            channel = self._channels.setdefault(id(replica), _Channel(replica))
            new = {key: each for key, each in self._unsent.items() if each.group % len(self.replicas) == home}
            if (new and eagerly) or ((new or channel.owed) and not channel.questions):
                channel.owed |= {key: self._unsent.pop(key) for key in new}
                channel.questions.append(replica.__ray_call__.remote(_exchange, new))

    def receive(self) -> dict[int, Completion]:
        """Waits a moment, and gives the replies that have ended, by the keys that `send` gave."""
        self.flush(eagerly=False)
        asked = {question: channel for channel in self._channels.values() for question in channel.questions}
        if not asked:
            time.sleep(_EXCHANGE_SECONDS)
            return {}
        ray.wait(list(asked), timeout=_WAIT_SECONDS)
        replies: dict[int, Completion] = {}
        for question in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0]:
            if (channel := asked[question]) in self._channels.values():
                channel.questions.remove(question)
                for key, reply in (self._answer(channel.replica, question) or {}).items():
                    del channel.owed[key]
                    replies[key] = reply
        return replies

    def drop(self, replica: Any) -> None:
        self.replicas = [each for each in self.replicas if each is not replica]
        self._shares = [
            _Share(each.batch, each.groups, each.turn) if each.replica is replica else each for each in self._shares
        ]
        if channel := self._channels.pop(id(replica), None):
            self._unsent |= channel.owed

    def _answer(self, replica: Any, question: Any) -> Any:
        """None if the replica is lost."""
        try:
            return ray.get(question)
        except RayError as error:
            failure = failures.describe(error)
            if not self._replaceable or failure.cause is Cause.GPU_FAULT:  # Another engine would get the same GPU.
                raise
            self.failures[id(replica)] = failure
            self.drop(replica)
            return None

    def _hear(self, share: _Share, replies: dict[int, list[Completion]]) -> bool:
        question = share.question
        share.question = None
        answer: list[Completion] | int | None = self._answer(share.replica, question)
        if answer is None:
            return False
        if isinstance(answer, int):
            before = share.finished
            share.finished = answer
            return answer > before
        stream = iter(answer)
        replies |= {place: [next(stream) for _ in group] for place, group in share.groups.items()}
        self._shares.remove(share)
        return True

    def _deal(self) -> None:
        homeless = [share for share in self._shares if not share.replica] if self.replicas else []
        for old in homeless:
            self._shares.remove(old)
            homes = spread([len(group[0].prompt) for group in old.groups.values()], len(self.replicas), old.turn)
            for home, replica in enumerate(self.replicas):
                if groups := {
                    at: group for (at, group), to in zip(old.groups.items(), homes, strict=True) if to == home
                }:
                    requests = [request for group in groups.values() for request in group]
                    # By way of its result, an error in the call comes to whoever collects.
                    ticket = replica.submit.remote(next(self._tickets), requests)
                    self._shares.append(_Share(old.batch, groups, old.turn, replica, ticket))


def _exchange(replica: Any, requests: dict[int, Request]) -> Any:
    """Runs in the replica."""
    return replica._background.exchange(requests, _EXCHANGE_SECONDS)


def spread(lengths: Sequence[int], replicas: int, turn: int) -> list[int]:
    """The replica for each prompt. A group stays whole, so that its prompt is read once.

    Replies cost most and their lengths are not known, so the counts are evened out first, and then the prompts' tokens.
    Who gets what is left over changes with `turn`.
    """
    homes = [0] * len(lengths)
    loads = [(0, 0)] * replicas
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        homes[index] = home = min(range(replicas), key=lambda at: (loads[at], (at - turn * len(lengths)) % replicas))
        loads[home] = (loads[home][0] + 1, loads[home][1] + lengths[index])
    return homes
