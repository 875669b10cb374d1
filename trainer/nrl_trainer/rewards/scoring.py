"""Scores a step's replies. A reward that fails is an error, never a reward of zero."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.spec import Reward
from nrl_trainer.data.prompts import Prompt, Prompts
from nrl_trainer.rewards.functions import RewardFunction
from nrl_trainer.samples import Reply

log = logging.getLogger(__name__)
_TOLERATED_SHARE = 0.5


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    replies: list[Reply]
    texts: list[str]


@dataclass(frozen=True)
class Scored:
    group: Group
    rewards: list[float]


class Scorer:
    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._functions = [RewardFunction.load(reward) for reward in rewards]
        self.fingerprint = hashlib.sha256(b"".join(function.source() for function in self._functions)).hexdigest()

    def require_fit(self, prompts: Prompts) -> None:
        if any(function.name == "math" for function in self._functions):
            if not prompts.answer_column:
                raise UserError("spec.data.train.columns.answer: the reward math needs a column of answers; name it")
            if prompts.first_unanswered:
                raise UserError(f"{prompts.first_unanswered}: the reward math needs an answer, and this row has none")
        offered = list(_arguments([Group(prompts.take(0, 1)[0], [], [])]))
        for function in self._functions:
            function.require_arguments(offered)

    def score(self, groups: Sequence[Group]) -> list[Scored]:
        """The groups that every reward could score. Fails if that is less than half of them."""
        totals = {index: [0.0] * len(group.replies) for index, group in enumerate(groups)}
        for function in self._functions:
            results = dict(zip(totals, _call(function, [groups[index] for index in totals]), strict=True))
            errors = {index: result for index, result in results.items() if isinstance(result, Exception)}
            totals = {
                index: [
                    total + function.weight * (value or 0) for total, value in zip(totals[index], values, strict=True)
                ]
                for index, values in results.items()
                if not isinstance(values, Exception)
            }
            if len(groups) - len(totals) > _TOLERATED_SHARE * len(groups):
                error = next(iter(errors.values()))
                raise UserError(
                    one_line(
                        f"the reward {function.name} failed on {len(errors)} of {len(groups)} prompts: "
                        f"{type(error).__name__}: {error}"
                    )
                ) from error
            for index, error in errors.items():
                where = groups[index].prompt.where
                log.warning("The reward %s failed on %s, which this step skips", function.name, where, exc_info=error)
        return [Scored(groups[index], rewards) for index, rewards in totals.items()]


def _call(function: RewardFunction, groups: list[Group]) -> list[list[float | None] | Exception]:
    """One call for all groups. If it fails, one for each, to find those at fault."""
    try:
        values = iter(function(_arguments(groups)))
    except Exception as error:  # noqa: BLE001 - the user's code can raise anything, and each error is reported
        if len(groups) == 1:
            return [error]
    else:
        return [[next(values) for _ in group.replies] for group in groups]
    return [result for group in groups for result in _call(function, [group])]


def _arguments(groups: Sequence[Group]) -> dict[str, list[Any]]:
    """A list for each argument, with an entry for each reply. They are copies, which a reward is free to change."""
    replies = [(g.prompt, reply, text) for g in groups for reply, text in zip(g.replies, g.texts, strict=True)]
    columns = {name: [prompt.columns[name] for prompt, _, _ in replies] for name in groups[0].prompt.columns}
    return copy.deepcopy(columns) | {
        "prompts": [copy.deepcopy(prompt.content) for prompt, _, _ in replies],
        "completions": [
            text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
            for prompt, _, text in replies
        ],
        "completion_ids": [list(reply.tokens) for _, reply, _ in replies],
    }
