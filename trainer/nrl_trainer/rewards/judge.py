"""The reward `judge`: an auxiliary model reads the completion and gives it a score."""

import json
import re
from collections.abc import Sequence
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.rewards import Reward
from nrl_trainer.experience import Messages
from nrl_trainer.models import thinking
from nrl_trainer.rewards.auxiliary_client import AuxiliaryRequest, AuxiliaryResponse, send_and_wait
from nrl_trainer.rewards.protocol import (
    RewardFailure,
    RewardInput,
    RewardOutcome,
    RewardResources,
    Score,
    missing_answers_hint,
)
from nrl_trainer.rewards.user_pattern import UserPattern

# Matches `{{name}}`, which stands for the text `{name}`, or the placeholder `{name}`.
_PLACEHOLDER = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")
_BUILT_IN_PLACEHOLDERS = ("reply", "transcript", "prompt")
# A number with the scale that may follow it, as in "7/10", which is then no number of its own.
_SCORE = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?|\.\d+)(?:[ *]{0,4}(?:/|(?:out )?of)[ *]{0,4}(\d+))?", re.IGNORECASE)
_DEFAULT_MAX_SCORE = 10


class JudgeReward:
    """A `RewardFn` that fills in a prompt template, and reads a score from the auxiliary model's verdict."""

    def __init__(self, reward: Reward, field: str, model_name: str) -> None:
        self.model_name = model_name
        self._template = reward.prompt or ""
        self._max_score = reward.max_score or _DEFAULT_MAX_SCORE
        self._pattern = UserPattern(reward, field) if reward.pattern else None
        # A verdict may repeat the scale after its score, as in "from 0 to 10".
        max_score = re.escape(f"{self._max_score:g}")
        self._scale_mention = re.compile(rf"(?<![\w.])[01] ?(?:to|and|[-\u2013]) ?{max_score}(?!\.?\d)")
        self._placeholders = [name for _, name in _PLACEHOLDER.findall(self._template) if name.isidentifier()]
        if not {"reply", "transcript"} & set(self._placeholders):
            raise UserError(f"{field}: its prompt would not show the completion; put {{reply}} in it")

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        offered = [*_BUILT_IN_PLACEHOLDERS, *columns]
        problems = []
        for name in self._placeholders:
            if name not in offered:
                hint = missing_answers_hint(columns, field) if name == "answer" else suggestion(name, offered)
                problems.append(f"shows {{{name}}}, which the data does not have; {hint}")
        return problems

    def __call__(self, inputs: Sequence[RewardInput], resources: RewardResources) -> list[RewardOutcome]:
        requests = [self._request(reward_input) for reward_input in inputs]
        return [self._outcome(verdict) for verdict in send_and_wait(resources.models[self.model_name], requests)]

    def _request(self, reward_input: RewardInput) -> AuxiliaryRequest:
        """Fills in the template in one pass, so that braces in a completion or a row are only text."""
        values = reward_input.columns | {
            "reply": reward_input.text,
            "transcript": _conversation_text(reward_input.messages or reward_input.text),
            "prompt": _conversation_text(reward_input.prompt),
        }

        def fill(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if escaped:
                return escaped
            return _value_text(values[name]) if name in values else match[0]

        prompt = _PLACEHOLDER.sub(fill, self._template)
        return AuxiliaryRequest([{"role": "user", "content": prompt}], reward_input.seed, reward_input.group)

    def _outcome(self, verdict: AuxiliaryResponse) -> RewardOutcome:
        try:
            return Score(self._parse_score(verdict) / self._max_score)
        except (ValueError, TimeoutError) as error:
            return RewardFailure.of(error)

    def _parse_score(self, verdict: AuxiliaryResponse) -> float:
        """Returns the last number after the verdict's thinking, or raises a ValueError if that is no valid score."""
        if verdict.error:
            raise ValueError(verdict.error)
        start = thinking.answer_start(verdict.text)
        text = verdict.text[start:]
        excerpt = repr(one_line(text[-200:]))
        # A number in the middle of its reasoning is not its score.
        is_unambiguous = self._pattern or _SCORE.fullmatch(text.strip())
        if verdict.truncated and (start is None or not is_unambiguous):
            raise ValueError(f"the verdict was truncated at {excerpt}; raise the maxNewTokens of {self.model_name}")
        if start is None:
            raise ValueError(f"the verdict's thinking never closes: {excerpt}")
        searched = self._pattern.last_capture(text) if self._pattern else self._scale_mention.sub(" ", text)
        if matches := _SCORE.findall(searched or ""):
            number, scale = matches[-1]
            has_other_scale = scale and float(scale) != self._max_score
            if 0 <= float(number) <= self._max_score and not has_other_scale:
                return float(number)
        raise ValueError(f"the verdict has no score from 0 to {self._max_score:g}: {excerpt}")


def _conversation_text(content: str | Messages) -> str:
    """Writes messages as lines of `role: text`. A single message needs no role."""
    if isinstance(content, str):
        return content
    texts = [_message_text(message) for message in content]
    if len(texts) == 1:
        return texts[0]
    return "\n".join(f"{message['role']}: {text}" for message, text in zip(content, texts, strict=True))


def _message_text(message: dict[str, Any]) -> str:
    return " ".join(_value_text(message[key]) for key in ("content", "tool_calls") if message.get(key))


def _value_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=lambda unknown: f"({type(unknown).__name__})")
