"""The three ways to write a reward function: TRL's, verl's, and verl's for a batch."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nrl_trainer.rewards.protocol import RewardInput

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]  # What it is given besides the columns.
    values: Callable[[RewardInput], tuple[Any, ...]]  # For one reply, in that order.
    answer: str  # The argument that the column of answers fills.
    batched: bool  # Whether each argument is a list with an entry for each reply.
    all_columns: bool  # Whether `**` takes them.
    for_the_call: tuple[str, ...] = ()  # What it is given once, and not for each reply.

    def arguments(self, entries: Sequence[RewardInput], named: Sequence[str]) -> Arguments:
        """They are copies, which a reward is free to change."""
        columns = [name for name in entries[0].columns if self.all_columns or name in named]
        rows = [
            {name: each.columns.get(name) for name in columns} | dict(zip(self.names, self.values(each), strict=True))
            for each in entries
        ]
        rows = [{name: _copy(name, value) for name, value in row.items()} for row in rows]
        return {name: [row[name] for row in rows] for name in rows[0]} if self.batched else rows[0]


def _copy(name: str, value: Any) -> Any:
    return list(value) if name == "completion_ids" else copy.deepcopy(value)  # Which is slow for so many numbers.


def _as_trl(entry: RewardInput) -> tuple[Any, ...]:
    alone = entry.text if isinstance(entry.prompt, str) else [{"role": "assistant", "content": entry.text}]
    return entry.prompt, alone if entry.messages is None else entry.messages, entry.tokens


def _as_verl(entry: RewardInput) -> tuple[Any, ...]:
    columns = entry.columns
    extra = columns.get("extra_info", columns) or {}
    if isinstance(extra, dict):
        extra = {"num_turns": None if entry.messages is None else 1 + len(entry.messages)} | extra
    return columns.get("data_source") or entry.source, entry.text, columns.get("answer"), extra


_TRL = Signature(
    ("prompts", "completions", "completion_ids"),
    _as_trl,
    "answer",
    batched=True,
    all_columns=True,
    for_the_call=("trainer_state", "log_metric", "log_extra"),
)
_VERL = Signature(("data_source", "solution_str", "ground_truth", "extra_info"), _as_verl, "ground_truth", False, False)
_VERL_BATCH = Signature(tuple(f"{name}s" for name in _VERL.names), _as_verl, "ground_truths", True, False)


def signature_of(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function).parameters
    return _VERL if "solution_str" in parameters else _VERL_BATCH if "solution_strs" in parameters else _TRL
