"""An episode's tokens. A conversation goes on from the ids that the engine sampled, never from their text."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.experience import Episode, Messages, Prompt
from nrl_trainer.rollout.workflows import tool_calls
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse
from nrl_trainer.rollout.workflows.template import ToolSchemas, TurnTokenizer
from nrl_trainer.samples import Completion, Images, Sample


@dataclass(frozen=True)
class _Conversation:
    messages: Messages  # The last is the model's.
    tools: ToolSchemas
    sample: Sample
    stop_token: int | None  # The one with which the model closed its last turn, if it did.


@dataclass(frozen=True)
class Turn:
    """A chat request in tokens."""

    request: ChatRequest
    tokens: list[int]  # All that the model reads.
    images: Images = ()
    conversation_index: int | None = None  # That of the conversation that it continues, if it begins none.


class Transcript:
    """The conversations of one try of an episode. Each becomes one training sample."""

    def __init__(self, tokenizer: TurnTokenizer, prompt: Prompt, prompt_messages: Messages) -> None:
        self.num_turns = 0
        self._tokenizer = tokenizer.for_row(prompt.columns)
        self._prompt = prompt
        self._prompt_messages = prompt_messages
        self._conversations: list[_Conversation] = []
        self._added_messages: Messages = []
        self._last_text = ""
        self._starts_in_thinking = False

    def prepare(self, request: ChatRequest) -> Turn:
        """Returns the request's tokens. It continues the latest conversation that its messages begin with, if any."""
        for index in reversed(range(len(self._conversations))):
            if turn := self._continuation(index, request):
                return turn
        if request.messages == self._prompt_messages and not request.tools:
            return Turn(request, self._prompt.tokens, self._prompt.images)
        if self._prompt.images:
            raise UserError("a row with images can only be continued as it is, without tools or changed messages")
        if self._prompt_messages[0] in request.messages and self._tokenizer.is_prerendered(self._prompt_messages):
            raise UserError(
                "a prompt that has the chat template's marks already can only be continued as it is, without tools "
                "or changed messages"
            )
        return Turn(request, self._tokenizer.first_turn(request.messages, request.tools))

    def record(self, turn: Turn, completion: Completion) -> ChatResponse:
        """Adds the engine's completion of a turn, and returns it as the workflow gets it."""
        request = turn.request
        text = self._tokenizer.decode(completion.tokens)
        first_stop = min((text.index(stop) for stop in request.stop if stop in text), default=len(text))
        self._last_text = self._tokenizer.prefix + text[:first_stop]
        self._starts_in_thinking = self._tokenizer.opens_thinking(turn.tokens)
        content, calls = tool_calls.parse(self._last_text) if request.tools else (self._last_text, [])
        numbered_calls = tuple(replace(call, id=f"call_{self.num_turns}_{index}") for index, call in enumerate(calls))
        response = ChatResponse(content, numbered_calls, completion.truncated, len(turn.tokens), len(completion.tokens))

        messages = [*request.messages, copy.deepcopy(response.message())]
        histories = [self._prompt_messages, *(conversation.messages for conversation in self._conversations)]
        num_known = max(_common_prefix_length(history, request.messages) for history in histories)
        self._added_messages += messages[num_known:]
        last_token = completion.tokens[-1]
        stop_token = last_token if self._tokenizer.is_special(last_token) and not completion.truncated else None
        if turn.conversation_index is None:
            sample = Sample(turn.tokens, replace(completion, loss_mask=[True] * len(completion.tokens)), turn.images)
            self._conversations.append(_Conversation(messages, request.tools, sample, stop_token))
        else:
            sample = _extended(self._conversations[turn.conversation_index].sample, turn.tokens, completion)
            self._conversations[turn.conversation_index] = _Conversation(messages, request.tools, sample, stop_token)
        self.num_turns += 1
        return response

    def episode(self, reward: float | None, parts: dict[str, float], *, truncated: bool) -> Episode:
        samples = [conversation.sample for conversation in self._conversations]
        if truncated:
            samples[-1] = replace(samples[-1], completion=replace(samples[-1].completion, truncated=True))
        return Episode(tuple(samples), self._last_text, self._added_messages, reward, parts, self._starts_in_thinking)

    def _continuation(self, index: int, request: ChatRequest) -> Turn | None:
        """Returns the request as the next turn of a conversation, or None if it is not that."""
        conversation = self._conversations[index]
        num_known = len(conversation.messages)
        new_messages = request.messages[num_known:]
        if conversation.tools != request.tools or not new_messages:
            return None
        if _common_prefix_length(conversation.messages, request.messages) < num_known:
            return None
        earlier_messages = request.messages[: num_known - 1]
        between = self._tokenizer.between_turns(earlier_messages, new_messages, request.tools, conversation.stop_token)
        if between is None:
            return None
        sample = conversation.sample
        return Turn(request, sample.prompt + sample.completion.tokens + between, sample.images, index)


def _extended(sample: Sample, turn_tokens: list[int], completion: Completion) -> Sample:
    """Returns the sample with another turn. The tokens between the model's turns are not learned."""
    earlier = sample.completion
    between = turn_tokens[len(sample) :]
    joined = replace(
        completion,
        tokens=earlier.tokens + between + completion.tokens,
        logprobs=earlier.logprobs + [0.0] * len(between) + completion.logprobs,
        loss_mask=(earlier.loss_mask or []) + [False] * len(between) + [True] * len(completion.tokens),
        truncated=earlier.truncated or completion.truncated,
        routes=earlier.routes and completion.routes and earlier.routes.extended(completion.routes),
        weight_version=min(earlier.weight_version, completion.weight_version),
    )
    return replace(sample, completion=joined)


def _common_prefix_length(first: Messages, second: Messages) -> int:
    """Returns how many messages both begin with."""
    for index, (first_message, second_message) in enumerate(zip(first, second, strict=False)):
        if _normalized(first_message) != _normalized(second_message):
            return index
    return min(len(first), len(second))


def _normalized(message: dict[str, Any]) -> object:
    """Returns what counts of a message. Clients send the model's back trimmed, with other call ids or more keys."""
    content = message.get("content") or ""
    if message["role"] == "assistant" and isinstance(content, str):
        content = content.strip()
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return message["role"], content, functions
