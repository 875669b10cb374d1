"""Divides a step's episodes at random among the updates of one pass. There is one mini-batch even without episodes."""

import random
from collections.abc import Sequence


def of_episodes(num_episodes: int, count: int, generator: random.Random) -> list[list[int]]:
    """Returns the episodes' indices in up to `count` mini-batches of about equal size."""
    count = max(1, min(count, num_episodes))
    order = generator.sample(range(num_episodes), num_episodes)
    return [sorted(order[start::count]) for start in range(count)]


def of_whole_groups(group_indices: Sequence[int], size: int, generator: random.Random) -> list[list[int]]:
    """Returns the episodes' indices in mini-batches of `size` groups each. The last one has those that are left."""
    episodes_by_group: dict[int, list[int]] = {}
    for episode, group in enumerate(group_indices):
        episodes_by_group.setdefault(group, []).append(episode)
    groups = generator.sample(list(episodes_by_group.values()), len(episodes_by_group))
    starts = range(0, max(1, len(groups)), size)
    return [sorted(episode for group in groups[start : start + size] for episode in group) for start in starts]
