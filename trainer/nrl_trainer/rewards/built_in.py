"""The rewards that need only a reply and its row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.spec.rewards import Reward
from nrl_trainer.models import thinking
from nrl_trainer.rewards.marked_answer import UnclosedBoxError, marked_answer
from nrl_trainer.rewards.protocol import (
    AuxiliaryTransports,
    RewardFailure,
    RewardInput,
    RewardOutcome,
    Score,
    missing_answers_hint,
)

NEED_ANSWERS = ("math", "exact")
_SECONDS = 5


class UserPattern:
    """The user's, so it may backtrack without end on what a model writes."""

    def __init__(self, reward: Reward, field: str) -> None:
        import regex

        self._seconds = reward.timeout_seconds or _SECONDS
        try:
            self._compiled = regex.compile(reward.pattern, regex.IGNORECASE if reward.ignore_case else 0)
        except (regex.error, RecursionError) as error:
            raise UserError(one_line(f"{field}: its pattern is not a regular expression: {error}; mend it")) from None

    def is_in(self, text: str) -> bool:
        return bool(self._compiled.search(text, timeout=self._seconds))

    def last(self, text: str, start: int = 0) -> str | None:
        """The first group that took part in the last match, or all of the match if there is no group.

        It must lie at `start` or later, while the rest of the pattern may match before that.
        """
        for searched, first_index in ((text[start:], 0), (text, start)):
            matches = list(self._compiled.finditer(searched, timeout=self._seconds))
            for group in range(1, self._compiled.groups + 1) or [0]:
                if matches and matches[-1].start(group) >= first_index:
                    return str(matches[-1][group])
        return None


@dataclass(frozen=True)
class BuiltInReward:
    grade: Callable[[RewardInput], float]
    needs_answers: bool

    @classmethod
    def of(cls, reward: Reward, field: str, longest_reply: int, beside: Sequence[Reward]) -> "BuiltInReward":
        """`beside` are the rewards of its list, whose `format` says which tags the completions have."""
        if reward.name in NEED_ANSWERS:
            return cls(_AnswerGrader(reward, field, beside), needs_answers=True)
        return cls(_grade(reward, field, longest_reply), needs_answers=False)

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        return (
            [f"needs answers; {missing_answers_hint(columns, field)}"]
            if self.needs_answers and "answer" not in columns
            else []
        )

    def __call__(self, entries: Sequence[RewardInput], models: AuxiliaryTransports) -> list[RewardOutcome]:
        return [self._outcome(entry) for entry in entries]

    def _outcome(self, entry: RewardInput) -> RewardOutcome:
        try:
            return Score(float(self.grade(entry)))
        except Exception as error:  # noqa: BLE001 - sympy can raise anything, and each error is reported
            return RewardFailure.of(error)


class _AnswerGrader:
    """`math` and `exact`. A completion that is truncated, or whose thinking never closes, has no answer."""

    def __init__(self, reward: Reward, field: str, beside: Sequence[Reward]) -> None:
        self._reward = reward
        self._pattern = UserPattern(reward, field) if reward.pattern else None
        self._marks = [thinking.ThinkingMarks.of_tag(other.think_tag) for other in beside if other.think_tag]
        self._answer_tags = [other.answer_tag for other in beside if other.answer_tag]
        if reward.name == "math":
            from nrl_trainer.rewards import maths  # It takes a second, which a run without it need not pay.

            self._is_right = maths.is_right

    def __call__(self, entry: RewardInput) -> bool:
        answer = entry.answer
        start = thinking.answer_start(entry.text, starts_in_thinking=entry.starts_in_thinking, own_marks=self._marks)
        if entry.truncated or start is None:
            return False
        if self._reward.name == "math":
            seconds = self._reward.timeout_seconds or _SECONDS
            return self._is_right(entry.text[start:], answer, seconds, self._answer_tags)
        return any(self._is_exact(given, answer) for given in self._readings(entry.text, start))

    def _readings(self, text: str, start: int) -> list[str]:
        """For `exact`: what the pattern finds, or else all after the thinking and what is marked in that."""
        if self._pattern:
            matched = self._pattern.last(text, start)
            return [] if matched is None else [matched]
        try:
            marked = marked_answer(text[start:], self._answer_tags)
        except UnclosedBoxError:
            marked = None
        return [text[start:], marked.text] if marked else [text[start:]]

    def _is_exact(self, given: str, answer: Any) -> bool:
        fold = str.casefold if self._reward.ignore_case else str
        accepted = answer if isinstance(answer, list) else [answer]
        return any(fold(given.strip()) == fold(str(one).strip()) for one in accepted)


def _grade(reward: Reward, field: str, longest_reply: int) -> Callable[[RewardInput], float]:
    if reward.name == "regex":
        pattern = UserPattern(reward, field)
        return lambda entry: pattern.is_in(entry.text)
    if reward.name == "format":
        think = reward.think_tag or "think"
        return lambda entry: _is_in_form(f"<{think}>" * entry.starts_in_thinking + entry.text, think, reward.answer_tag)
    return lambda entry: -abs(len(entry.tokens) - (reward.target_tokens or 0)) / longest_reply


def _is_in_form(text: str, think: str, answer: str | None) -> bool:
    tags = [f"<{end}{tag}>" for tag in (think, answer) if tag for end in ("", "/")]
    pieces = []
    for tag in tags:
        before, found, text = text.partition(tag)
        if not found:
            return False
        pieces.append(before)
    pieces.append(text)
    filled = [False, True, False, True, False] if answer else [False, True, True]
    return [bool(piece.strip()) for piece in pieces] == filled and not any(t in p for t in tags for p in pieces)
