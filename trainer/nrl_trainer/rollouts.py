"""All engines as one source of replies."""

from collections.abc import Sequence
from typing import Any

from nrl_trainer.calls import gather
from nrl_trainer.samples import Reply, Request


class Rollouts:
    def __init__(self, replicas: list[Any]) -> None:
        self.replicas = replicas
        self._places: dict[int, list[tuple[int, int]]] = {}  # For each group of a batch: its replica and its size.

    def submit(self, batch: int, groups: Sequence[Sequence[Request]]) -> None:
        """Returns as soon as the engines have the requests."""
        homes = spread([len(group[0].prompt) for group in groups], len(self.replicas), turn=batch)
        shares: list[list[Request]] = [[] for _ in self.replicas]
        for home, group in zip(homes, groups, strict=True):
            shares[home] += group
        gather(replica.submit.remote(batch, share) for replica, share in zip(self.replicas, shares, strict=True))
        self._places[batch] = [(home, len(group)) for home, group in zip(homes, groups, strict=True)]

    def collect(self, batch: int) -> list[list[Reply]]:
        streams = [iter(replies) for replies in gather(replica.collect.remote(batch) for replica in self.replicas)]
        return [[next(streams[home]) for _ in range(size)] for home, size in self._places.pop(batch)]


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
