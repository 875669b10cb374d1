"""The reward `judge`: an auxiliary model's score."""

import json
import re
from collections.abc import Sequence
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.rewards import Reward
from nrl_trainer.experience import Messages
from nrl_trainer.models import thinking
from nrl_trainer.rewards.auxiliary_client import AuxiliaryRequest, AuxiliaryResponse, answers
from nrl_trainer.rewards.built_in import UserPattern
from nrl_trainer.rewards.protocol import (
    AuxiliaryTransports,
    RewardFailure,
    RewardInput,
    RewardOutcome,
    Score,
    missing_answers_hint,
)

_PLACE = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")  # A name in doubled braces stands for itself in single ones.
_OURS = ("reply", "transcript", "prompt")
# A number with the scale that may follow it, as in "7/10", which is then no number of its own.
_SCORE = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?|\.\d+)(?:[ *]{0,4}(?:/|(?:out )?of)[ *]{0,4}(\d+))?", re.IGNORECASE)
_MAX_SCORE = 10


class JudgeReward:
    def __init__(self, reward: Reward, field: str, model: str) -> None:
        self.model = model
        self._template = reward.prompt or ""
        self._most = reward.max_score or _MAX_SCORE
        self._pattern = UserPattern(reward, field) if reward.pattern else None
        # A verdict may repeat the scale after its score.
        self._range = re.compile(rf"(?<![\w.])[01] ?(?:to|and|[-\u2013]) ?{re.escape(f'{self._most:g}')}(?!\.?\d)")
        self._names = [name for _, name in _PLACE.findall(self._template) if name.isidentifier()]
        if not {"reply", "transcript"} & set(self._names):
            raise UserError(f"{field}: its prompt would not show the reply; put {{reply}} in it")

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        offered = [*_OURS, *columns]
        return [
            f"shows {{{name}}}, which the data does not have; "
            + (missing_answers_hint(columns, field) if name == "answer" else suggestion(name, offered))
            for name in self._names
            if name not in offered
        ]

    def __call__(self, entries: Sequence[RewardInput], models: AuxiliaryTransports) -> list[RewardOutcome]:
        questions = [
            AuxiliaryRequest([{"role": "user", "content": self._ask(each)}], each.seed, each.group) for each in entries
        ]
        return [self._outcome(verdict) for verdict in answers(models[self.model], questions)]

    def _ask(self, entry: RewardInput) -> str:
        """In one pass, so braces in a reply or a row are only text."""
        values = entry.columns | {
            "reply": entry.text,
            "transcript": _spoken(entry.messages or entry.text),
            "prompt": _spoken(entry.prompt),
        }
        return _PLACE.sub(lambda at: at[1] or (_text(values[at[2]]) if at[2] in values else at[0]), self._template)

    def _outcome(self, verdict: AuxiliaryResponse) -> RewardOutcome:
        try:
            return Score(self._read(verdict) / self._most)
        except (ValueError, TimeoutError) as error:
            return RewardFailure.of(error)

    def _read(self, verdict: AuxiliaryResponse) -> float:
        if verdict.error:
            raise ValueError(verdict.error)
        start = thinking.answer_start(verdict.text)
        text = verdict.text[start:]
        shown = repr(one_line(text[-200:]))
        # A number in the middle of its reasoning is not its score.
        if verdict.truncated and (start is None or not (self._pattern or _SCORE.fullmatch(text.strip()))):
            raise ValueError(f"the verdict was cut off at {shown}; raise the maxNewTokens of {self.model}")
        if start is None:
            raise ValueError(f"the verdict's thinking never closes: {shown}")
        found = (self._pattern.last(text) or "") if self._pattern else self._range.sub(" ", text)
        number, scale = (_SCORE.findall(found) or [("", "")])[-1]
        if not number or not 0 <= float(number) <= self._most or (scale and float(scale) != self._most):
            raise ValueError(f"the verdict has no score from 0 to {self._most:g}: {shown}")
        return float(number)


def _spoken(content: str | Messages) -> str:
    if isinstance(content, str):
        return content
    said = [" ".join(_text(each[key]) for key in ("content", "tool_calls") if each.get(key)) for each in content]
    if len(said) == 1:
        return said[0]
    return "\n".join(f"{each['role']}: {text}" for each, text in zip(content, said, strict=True))


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=lambda other: f"({type(other).__name__})")
