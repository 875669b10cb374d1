"""Scores a step's replies. A reward that fails is an error, never a reward of zero."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_api.causes import PassingError
from nrl_api.errors import UserError, one_line
from nrl_api.rewards import Reward
from nrl_trainer.data.prompts import Prompt
from nrl_trainer.rewards.functions import RewardFunction
from nrl_trainer.samples import Reply

log = logging.getLogger(__name__)
_TOLERATED_SHARE = 0.5
Value = float | Exception | None


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    replies: list[Reply]
    texts: list[str]

    def only(self, indices: Sequence[int]) -> "Group":
        return Group(self.prompt, [self.replies[index] for index in indices], [self.texts[index] for index in indices])


@dataclass(frozen=True)
class Scored:
    group: Group
    rewards: list[float]


class Scorer:
    def __init__(self, rewards: Sequence[Reward], project: Path | None = None, workdir: Path | None = None) -> None:
        """The rewards are imported from `project`, and run in `workdir` or else there."""
        project = (project or Path()).absolute()
        self._folder = (workdir or project).absolute()
        with chdir(self._folder):
            self._functions = [RewardFunction.load(reward, project) for reward in rewards]
        self.fingerprint = hashlib.sha256(b"".join(function.source() for function in self._functions)).hexdigest()

    def score(self, groups: Sequence[Group]) -> list[Scored]:
        """Leaves out each reply that a reward failed on or that none applied to. Fails if that is most of them."""
        with chdir(self._folder):
            by_function = [_call(function, list(groups)) for function in self._functions]
        by_reply = zip(*by_function, strict=True)
        scored = []
        for group in groups:
            totals = [self._total(next(by_reply)) for _ in group.replies]
            rewards = {index: total for index, total in enumerate(totals) if total is not None}
            if len(rewards) > 1:  # An advantage needs something to compare with.
                scored.append(Scored(group.only(list(rewards)), list(rewards.values())))
        self._report(groups, by_function, sum(len(item.rewards) for item in scored))
        return scored

    def _total(self, values: Sequence[Value]) -> float | None:
        terms = [f.weight * value for f, value in zip(self._functions, values, strict=True) if isinstance(value, float)]
        return sum(terms) if terms and not any(isinstance(value, Exception) for value in values) else None

    def _report(self, groups: Sequence[Group], by_function: list[list[Value]], kept: int) -> None:
        rows = [group.prompt.where for group in groups for _ in group.replies]
        too_few = kept < (1 - _TOLERATED_SHARE) * len(rows)
        for function, values in zip(self._functions, by_function, strict=True):
            if errors := [
                (row, value) for row, value in zip(rows, values, strict=True) if isinstance(value, Exception)
            ]:
                row, error = errors[0]
                summary = f"the reward {function.name} failed on {len(errors)} of {len(rows)} replies"
                if too_few:
                    raise PassingError(one_line(f"{summary}: {type(error).__name__}: {error}")) from error
                log.warning("This step goes on although %s; the first is to %s", summary, row, exc_info=error)
        if too_few:
            raise UserError(f"only {kept} of {len(rows)} replies can be compared; all rewards gave None for the others")


def _call(function: RewardFunction, groups: list[Group]) -> list[Value]:
    """One call for all replies. If it fails, one for each group and then for each reply, to find those at fault."""
    try:
        return list(function(_arguments(groups)))
    except UserError:
        raise
    except Exception as error:  # noqa: BLE001 - the user's code can raise anything, and each error is reported
        parts = groups if len(groups) > 1 else [groups[0].only([index]) for index in range(len(groups[0].replies))]
        if len(parts) == 1:
            return [error]
    return [value for part in parts for value in _call(function, [part])]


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
