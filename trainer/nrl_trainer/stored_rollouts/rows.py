"""The rows of `rollouts/`. docs/rollouts.md describes the columns, which are part of the stored format."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from nrl_api.chat_text import format_content
from nrl_api.spec.data import Data, EvalSet, Source
from nrl_api.storage.records import FORMAT_VERSION
from nrl_api.storage.rollouts import FORMAT_KEY, Split
from nrl_trainer.experience import Episode, Group

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "split": pa.string(),
        "source": pa.string(),
        "row_id": pa.int64(),
        "group_index": pa.int32(),
        "completion_index": pa.int32(),
        "prompt": pa.large_string(),
        "completion": pa.large_string(),
        "messages": pa.large_string(),
        "answer": pa.string(),
        "reward": pa.float64(),
        "parts": pa.map_(pa.string(), pa.float64()),
        "advantage": pa.float64(),
        "length": pa.int32(),
        "finish_reason": pa.string(),
        "weight_version": pa.int64(),
        "version_spans": pa.list_(pa.struct({"version": pa.int64(), "tokens": pa.int32()})),
        "extra": pa.string(),
    },
    metadata={FORMAT_KEY: str(FORMAT_VERSION)},
)


@dataclass(frozen=True)
class GeneratedRows:
    """The completions of a step, or of a chunk of an evaluation.

    Scoring and sampling leave episodes out. An episode keeps its tuple of samples through both, and is known by that.
    """

    step: int
    split: Split
    generated: Sequence[Group]
    scored: Sequence[Group]
    trained: Sequence[Group] = ()
    advantages: Sequence[float] = ()  # One for each episode of `trained`, if the run learns.
    first_group_index: int = 0

    def to_table(self, data: Data) -> pa.Table:
        return pa.Table.from_pylist(list(self._rows(data)), SCHEMA)

    def _rows(self, data: Data) -> Iterator[dict[str, object]]:
        scored_episodes = {id(episode.samples): episode for episode in _episodes(self.scored)}
        trained_ids = (id(episode.samples) for episode in _episodes(self.trained))
        advantages = dict(zip(trained_ids, self.advantages, strict=bool(self.advantages)))
        data_sets = data.sets
        for group_index, group in enumerate(self.generated, self.first_group_index):
            prompt = group.prompt
            data_set = data_sets[prompt.field]
            answer = prompt.columns.get("answer")
            of_group = {
                "step": self.step,
                "split": self.split,
                "source": data_set.name if isinstance(data_set, Source | EvalSet) else prompt.field,
                "row_id": prompt.row_index,
                "group_index": group_index,
                "prompt": _utf8(format_content(prompt.content)),
                "answer": _utf8(answer) if isinstance(answer, str) else _json(answer),
            }
            for completion_index, episode in enumerate(group.episodes):
                scored = scored_episodes.get(id(episode.samples))
                yield of_group | {
                    "completion_index": completion_index,
                    "completion": _utf8(episode.text),
                    "messages": _json(episode.messages),
                    "reward": scored.reward if scored else None,
                    "parts": [(_utf8(name), value) for name, value in scored.parts.items()] if scored else [],
                    "advantage": advantages.get(id(episode.samples)),
                    "length": episode.num_loss_tokens,
                    "finish_reason": "length" if episode.truncated else "stop",
                    "weight_version": episode.weight_version,
                    "version_spans": [span._asdict() for span in episode.version_spans],
                    "extra": _json(scored.extra or None) if scored else None,
                }


def _episodes(groups: Sequence[Group]) -> Iterator[Episode]:
    return (episode for group in groups for episode in group.episodes)


def _json(value: object) -> bytes | None:
    return None if value is None else _utf8(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")  # A tool's output may have a lone surrogate, which Parquet cannot hold.
