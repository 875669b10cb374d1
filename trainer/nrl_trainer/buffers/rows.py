"""The rows that a group is stored as, one for each episode. nrl reads only `data`, and the rest is for people."""

import json
import math
import re
from collections.abc import Sequence
from typing import TypedDict

from nrl_trainer.buffers.serialization import encode_group, to_json_types
from nrl_trainer.experience import Episode, Group

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")  # PostgreSQL takes no NUL, and UTF-8 has no surrogates.


class EpisodeRow(TypedDict):
    """A line of a step's file, or a row of the table `nrl_episodes`."""

    step: int
    position: int
    episode: int
    prompt: str
    text: str | None
    reward: float | None
    data: str | None  # The whole group, in its first row.


def rows_of(group: Group, step: int, position: int) -> list[EpisodeRow]:
    """Returns the group's rows. A group without episodes still gets one, to hold its `data`."""
    content = group.prompt.content
    prompt = content if isinstance(content, str) else json.dumps(to_json_types(content), ensure_ascii=False)
    prompt = _storable(prompt)
    episodes: Sequence[Episode | None] = group.episodes or (None,)
    return [
        EpisodeRow(
            step=step,
            position=position,
            episode=index,
            prompt=prompt,
            text=_storable(episode.text) if episode else None,
            reward=_finite_or_none(episode.reward) if episode else None,
            data=encode_group(group) if index == 0 else None,
        )
        for index, episode in enumerate(episodes)
    ]


def _storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def _finite_or_none(reward: float | None) -> float | None:
    return float(reward) if reward is not None and math.isfinite(reward) else None
