"""The rewards that need only a reply and its row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.rewards import Reward
from nrl_trainer.rewards.grading import Entry, Failure, Models, Outcome, Score, no_answers

NEED_ANSWERS = ("math", "exact")
_SECONDS = 5


class Pattern:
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

    def last(self, text: str) -> str | None:
        """The first group that took part in the last match, or all of the match if there is no group."""
        matches = list(self._compiled.finditer(text, timeout=self._seconds))
        groups = (matches[-1].groups() or [matches[-1][0]]) if matches else ()
        return next((group for group in groups if group is not None), None)


@dataclass(frozen=True)
class BuiltIn:
    grade: Callable[[Entry], float]
    needs_answers: bool

    @classmethod
    def of(cls, reward: Reward, field: str, longest_reply: int) -> "BuiltIn":
        return cls(_grade(reward, field, longest_reply), reward.name in NEED_ANSWERS)

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        return (
            [f"needs answers; {no_answers(columns, field)}"] if self.needs_answers and "answer" not in columns else []
        )

    def __call__(self, entries: Sequence[Entry], models: Models) -> list[Outcome]:
        return [self._outcome(entry) for entry in entries]

    def _outcome(self, entry: Entry) -> Outcome:
        try:
            return Score(float(self.grade(entry)))
        except Exception as error:  # noqa: BLE001 - sympy can raise anything, and each error is reported
            return Failure.of(error)


def _grade(reward: Reward, field: str, longest_reply: int) -> Callable[[Entry], float]:
    pattern = Pattern(reward, field) if reward.pattern else None
    match reward.name:
        case "math":
            from nrl_trainer.rewards import maths

            return lambda entry: maths.is_right(entry.text, entry.answer, reward.timeout_seconds or _SECONDS)
        case "exact":
            fold = str.casefold if reward.ignore_case else str
            return lambda entry: _is_exact(pattern.last(entry.text) if pattern else entry.text, entry.answer, fold)
        case "regex":
            assert pattern, "the API requires one"
            return lambda entry: pattern.is_in(entry.text)
        case "format":
            return lambda entry: _is_in_form(entry.text, reward.think_tag or "think", reward.answer_tag)
    return lambda entry: -abs(len(entry.tokens) - (reward.target_tokens or 0)) / longest_reply


def _is_exact(given: str | None, answer: Any, fold: Callable[[str], str]) -> bool:
    right = answer if isinstance(answer, list) else [answer]
    return given is not None and any(fold(given.strip()) == fold(str(each).strip()) for each in right)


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
