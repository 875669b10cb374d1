"""The built-in rewards that need only a completion and its row: `math`, `exact`, `regex`, `format` and `length`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nrl_api.spec.rewards import Reward
from nrl_trainer.models import thinking
from nrl_trainer.rewards.marked_answer import UnclosedBoxError, marked_answer
from nrl_trainer.rewards.protocol import (
    RewardFailure,
    RewardInput,
    RewardOutcome,
    RewardResources,
    Score,
    missing_answers_hint,
)
from nrl_trainer.rewards.user_pattern import DEFAULT_TIMEOUT_SECONDS, UserPattern

ANSWER_REWARDS = ("math", "exact")  # They compare a completion with its row's answer.


@dataclass(frozen=True)
class BuiltInReward:
    """A `RewardFn` that scores each completion by itself, with one of nrl's own functions."""

    compute: Callable[[RewardInput], float]
    needs_answers: bool = False

    @classmethod
    def from_spec(cls, reward: Reward, field: str, siblings: Sequence[Reward]) -> "BuiltInReward":
        """Builds the reward. `siblings` are the rewards of its list, whose `format` says which tags completions use."""
        if reward.name in ANSWER_REWARDS:
            return cls(_AnswerMatcher(reward, field, siblings), needs_answers=True)
        if reward.name == "regex":
            pattern = UserPattern(reward, field)
            return cls(lambda reward_input: pattern.occurs_in(reward_input.text))
        if reward.name == "format":
            return cls(partial(_has_format, reward.think_tag or "think", reward.answer_tag))
        return cls(partial(_length_penalty, reward.target_tokens or 0))

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        if self.needs_answers and "answer" not in columns:
            return [f"needs answers; {missing_answers_hint(columns, field)}"]
        return []

    def __call__(self, inputs: Sequence[RewardInput], resources: RewardResources) -> list[RewardOutcome]:
        return [self._outcome(reward_input) for reward_input in inputs]

    def _outcome(self, reward_input: RewardInput) -> RewardOutcome:
        try:
            return Score(float(self.compute(reward_input)))
        except Exception as error:  # noqa: BLE001 - sympy can raise anything, and each error is reported
            return RewardFailure.of(error)


class _AnswerMatcher:
    """Computes `math` and `exact`. A completion that is truncated, or whose thinking never closes, has no answer."""

    def __init__(self, reward: Reward, field: str, siblings: Sequence[Reward]) -> None:
        self._reward = reward
        self._pattern = UserPattern(reward, field) if reward.pattern else None
        self._think_tags = [
            thinking.ThinkingMarks.of_tag(sibling.think_tag) for sibling in siblings if sibling.think_tag
        ]
        self._answer_tags = [sibling.answer_tag for sibling in siblings if sibling.answer_tag]
        if reward.name == "math":
            from nrl_trainer.rewards import maths  # It takes a second, which a run without it need not pay.

            self._is_right = maths.is_right

    def __call__(self, reward_input: RewardInput) -> bool:
        answer = reward_input.answer
        text = reward_input.text
        start = thinking.answer_start(
            text, starts_in_thinking=reward_input.starts_in_thinking, extra_marks=self._think_tags
        )
        if reward_input.truncated or start is None:
            return False
        if self._reward.name == "math":
            seconds = self._reward.timeout_seconds or DEFAULT_TIMEOUT_SECONDS
            return self._is_right(text[start:], answer, seconds, self._answer_tags)
        return any(self._equals_answer(candidate, answer) for candidate in self._exact_candidates(text, start))

    def _exact_candidates(self, text: str, start: int) -> list[str]:
        """Returns what the pattern finds, or else all text after the thinking and the answer that is marked in it."""
        if self._pattern:
            captured = self._pattern.last_capture(text, start)
            return [] if captured is None else [captured]
        try:
            marked = marked_answer(text[start:], self._answer_tags)
        except UnclosedBoxError:
            marked = None
        return [text[start:], marked.text] if marked else [text[start:]]

    def _equals_answer(self, candidate: str, answer: Any) -> bool:
        fold_case = str.casefold if self._reward.ignore_case else str
        accepted_answers = answer if isinstance(answer, list) else [answer]
        return any(fold_case(candidate.strip()) == fold_case(str(accepted).strip()) for accepted in accepted_answers)


def _length_penalty(target_tokens: int, reward_input: RewardInput) -> float:
    return -abs(len(reward_input.tokens) - target_tokens) / reward_input.token_limit


def _has_format(think_tag: str, answer_tag: str | None, reward_input: RewardInput) -> bool:
    """Whether the completion is `<think>a</think>b`, or with an answer tag `<think>a</think><answer>b</answer>`."""
    rest = reward_input.text
    if reward_input.starts_in_thinking:
        rest = f"<{think_tag}>{rest}"
    tags = [f"<{think_tag}>", f"</{think_tag}>"]
    must_have_text = [False, True, True]  # For each segment before, between and after the tags.
    if answer_tag:
        tags += [f"<{answer_tag}>", f"</{answer_tag}>"]
        must_have_text = [False, True, False, True, False]

    segments = []
    for tag in tags:
        if tag not in rest:
            return False
        segment, _, rest = rest.partition(tag)
        segments.append(segment)
    segments.append(rest)
    has_text = [bool(segment.strip()) for segment in segments]
    has_stray_tag = any(tag in segment for tag in tags for segment in segments)
    return has_text == must_have_text and not has_stray_tag
