"""The three ways to write a reward function: TRL's, verl's, and verl's for a batch."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nrl_trainer.rewards.protocol import RewardInput

_MAX_SHARED_BITS = 19  # The objects of so many ids take 20 MB.


@dataclass(frozen=True)
class CallingConvention:
    """The arguments that a reward function is offered, and how they are computed."""

    names: tuple[str, ...]  # The arguments for each completion, besides the row's columns.
    values: Callable[[RewardInput], tuple[Any, ...]]  # Gives their values for one completion, in that order.
    answer_name: str  # The argument that the column of answers fills.
    batched: bool  # Whether each argument is a list with an entry for each completion.
    offers_all_columns: bool = False  # Whether `**kwargs` gets the columns that the function does not name.
    per_call_names: tuple[str, ...] = ()  # The arguments that are given once, and not for each completion.

    def arguments(self, inputs: Sequence[RewardInput], parameter_names: Sequence[str]) -> dict[str, Any]:
        """Returns the arguments for these completions. They are copies, which a reward is free to change."""
        columns = [name for name in inputs[0].columns if self.offers_all_columns or name in parameter_names]
        rows = []
        for reward_input in inputs:
            row = {name: reward_input.columns.get(name) for name in columns}
            row.update(zip(self.names, self.values(reward_input), strict=True))
            rows.append({name: _copy(name, value) for name, value in row.items()})
        if not self.batched:
            return rows[0]
        return {name: [row[name] for row in rows] for name in rows[0]}


def _copy(name: str, value: Any) -> Any:
    if name == "completion_ids":
        return _token_list(value)
    return copy.deepcopy(value)


def _token_list(tokens: Sequence[int]) -> list[int]:
    """Returns a list that shares its `int` objects with all others, so that a token takes 8 bytes and not 40."""
    ids = np.asarray(tokens, np.int64)
    num_bits = int(ids.max(initial=0)).bit_length()
    if num_bits > _MAX_SHARED_BITS:
        return list(tokens)
    shared: list[int] = _all_ints(num_bits)[ids].tolist()
    return shared


@cache
def _all_ints(num_bits: int) -> NDArray[np.object_]:
    return np.arange(2**num_bits).astype(object)


def _trl_values(reward_input: RewardInput) -> tuple[Any, ...]:
    completion: Any
    if reward_input.messages is not None:
        completion = reward_input.messages
    elif isinstance(reward_input.prompt, str):
        completion = reward_input.text
    else:
        completion = [{"role": "assistant", "content": reward_input.text}]
    return reward_input.prompt, completion, reward_input.tokens


def _verl_values(reward_input: RewardInput) -> tuple[Any, ...]:
    columns = reward_input.columns
    extra_info = columns.get("extra_info", columns) or {}
    if isinstance(extra_info, dict):
        num_turns = None if reward_input.messages is None else 1 + len(reward_input.messages)
        extra_info = {"num_turns": num_turns} | extra_info
    data_source = columns.get("data_source") or reward_input.source
    return data_source, reward_input.text, columns.get("answer"), extra_info


_TRL = CallingConvention(
    names=("prompts", "completions", "completion_ids"),
    values=_trl_values,
    answer_name="answer",
    batched=True,
    offers_all_columns=True,
    per_call_names=("trainer_state", "log_metric", "log_extra"),
)
_VERL = CallingConvention(
    names=("data_source", "solution_str", "ground_truth", "extra_info"),
    values=_verl_values,
    answer_name="ground_truth",
    batched=False,
)
_VERL_BATCH = CallingConvention(
    names=("data_sources", "solution_strs", "ground_truths", "extra_infos"),
    values=_verl_values,
    answer_name="ground_truths",
    batched=True,
)


def convention_of(function: Callable[..., Any]) -> CallingConvention:
    """Tells a function's convention by the names of its parameters."""
    parameters = inspect.signature(function).parameters
    if "solution_str" in parameters:
        return _VERL
    if "solution_strs" in parameters:
        return _VERL_BATCH
    return _TRL
