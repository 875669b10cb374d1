"""An episode's tokens. A conversation goes on from the ids that the engine produced, never from their text."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.experience import Episode, Messages, Prompt
from nrl_trainer.rollout.workflows import tool_calls
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse
from nrl_trainer.rollout.workflows.template import Template, Tools
from nrl_trainer.samples import Completion, Images, Sample


@dataclass(frozen=True)
class _Conversation:
    messages: Messages  # The last is the model's.
    tools: Tools
    sample: Sample
    ending: int | None  # The token with which the model closed its turn, if it did.


@dataclass(frozen=True)
class Turn:
    question: ChatRequest
    tokens: list[int]  # All that the model reads.
    images: Images = ()
    extends: int | None = None  # Which conversation.


class Transcript:
    def __init__(self, template: Template, prompt: Prompt, messages: Messages) -> None:
        """`messages` are the prompt's."""
        self.turns = 0
        self._template = template.for_row(prompt.columns)
        self._prompt = prompt
        self._given = messages
        self._conversations: list[_Conversation] = []
        self._added: Messages = []
        self._text = ""
        self._starts_in_thinking = False

    def prepare(self, question: ChatRequest) -> Turn:
        messages = question.messages
        tools = question.tools
        for at, each in reversed(list(enumerate(self._conversations))):
            known = len(each.messages)
            if each.tools == tools and _shared(each.messages, messages) == known < len(messages):
                glue = self._template.glue(messages[: known - 1], messages[known:], tools, each.ending)
                if glue is not None:
                    return Turn(
                        question, each.sample.prompt + each.sample.completion.tokens + glue, each.sample.images, at
                    )
        if messages == self._given and not tools:
            return Turn(question, self._prompt.tokens, self._prompt.images)
        if self._prompt.images:
            raise UserError("a row with images can only be continued as it is, without tools or changed messages")
        if self._given[0] in messages and self._template.has_marks(self._given):
            raise UserError(
                "a prompt that has the chat template's marks already can only be continued as it is, without tools "
                "or changed messages"
            )
        return Turn(question, self._template.opening(messages, tools))

    def record(self, turn: Turn, reply: Completion) -> ChatResponse:
        question = turn.question
        said = self._template.text(reply.tokens)
        said = said[: min((said.index(stop) for stop in question.stop if stop in said), default=None)]
        self._text = self._template.prefix + said
        self._starts_in_thinking = self._template.opens_thinking(turn.tokens)
        content, found = tool_calls.parse(self._text) if question.tools else (self._text, [])
        numbered = tuple(replace(call, id=f"call_{self.turns}_{at}") for at, call in enumerate(found))
        answer = ChatResponse(content, numbered, reply.truncated, len(turn.tokens), len(reply.tokens))

        messages = [*question.messages, copy.deepcopy(answer.message())]
        earlier = [self._given, *(each.messages for each in self._conversations)]
        self._added += messages[max(_shared(each, question.messages) for each in earlier) :]
        ending = reply.tokens[-1] if self._template.is_special(reply.tokens[-1]) and not reply.truncated else None
        if turn.extends is None:
            sample = Sample(turn.tokens, replace(reply, loss_mask=[True] * len(reply.tokens)), turn.images)
            self._conversations.append(_Conversation(messages, question.tools, sample, ending))
        else:
            sample = _extended(self._conversations[turn.extends].sample, turn.tokens, reply)
            self._conversations[turn.extends] = _Conversation(messages, question.tools, sample, ending)
        self.turns += 1
        return answer

    def episode(self, reward: float | None, parts: dict[str, float], *, truncated: bool) -> Episode:
        *samples, last = (each.sample for each in self._conversations)
        last = replace(last, completion=replace(last.completion, truncated=True)) if truncated else last
        return Episode((*samples, last), self._text, self._added, reward, parts, self._starts_in_thinking)


def _extended(sample: Sample, read: list[int], reply: Completion) -> Sample:
    old = sample.completion
    glue = read[len(sample) :]
    joined = replace(
        reply,
        tokens=old.tokens + glue + reply.tokens,
        logprobs=old.logprobs + [0.0] * len(glue) + reply.logprobs,
        loss_mask=[*(old.loss_mask or ()), *[False] * len(glue), *[True] * len(reply.tokens)],
        truncated=old.truncated or reply.truncated,
        weight_version=min(old.weight_version, reply.weight_version),
    )
    return replace(sample, completion=joined)


def _shared(one: Messages, other: Messages) -> int:
    """How many messages both begin with."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if _gist(a) != _gist(b)), min(len(one), len(other)))


def _gist(message: dict[str, Any]) -> object:
    """Clients send a reply back trimmed, with other ids for its calls, or with more keys."""
    content = message.get("content") or ""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    trimmed = content.strip() if message["role"] == "assistant" and isinstance(content, str) else content
    return message["role"], trimmed, functions
