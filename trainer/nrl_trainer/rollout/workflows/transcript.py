"""An episode's tokens. A conversation goes on from the ids that the engine sampled, never from their text."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nrl_api.errors import UserError
from nrl_trainer.experience import Episode, Messages, Prompt
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, TokenRequest, TurnRequest
from nrl_trainer.rollout.workflows.template import TurnEnd, TurnTokenizer
from nrl_trainer.rollout.workflows.tool_calls import ToolCall, ToolSchemas
from nrl_trainer.samples import Completion, Images, Sample


@dataclass(frozen=True)
class _Conversation:
    messages: Messages  # The last is the model's. There are none after a turn in token ids.
    tools: ToolSchemas
    sample: Sample
    end: TurnEnd  # Of the model's last turn.


@dataclass(frozen=True)
class Turn:
    """A request in tokens."""

    request: TurnRequest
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

    def prepare(self, request: TurnRequest) -> Turn:
        """Returns the request's tokens. It continues the latest conversation that it begins with, if any."""
        if isinstance(request, TokenRequest):
            return self._prepare_tokens(request)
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
        if isinstance(request, TokenRequest):
            return self._record_tokens(turn, _until_stop_token(completion, request.stop_token_ids))
        text = self._tokenizer.decode(completion.tokens, request.tools)
        stop_string = min((stop for stop in request.stop if stop in text), key=text.index, default=None)
        self._last_text = self._tokenizer.completion_text(text.partition(stop_string)[0] if stop_string else text)
        self._starts_in_thinking = self._tokenizer.opens_thinking(turn.tokens)
        content, calls = self._content_and_calls(request.tools, completion.truncated)
        response = _response(content, calls, turn, completion)

        messages = [*request.messages, copy.deepcopy(response.message())]
        histories = [self._prompt_messages, *(conversation.messages for conversation in self._conversations)]
        num_known = max(_common_prefix_length(history, request.messages) for history in histories)
        self._added_messages += messages[num_known:]
        last_token = completion.tokens[-1]
        is_closed = self._tokenizer.is_hidden(last_token, request.tools) and not completion.truncated
        end = TurnEnd(last_token if is_closed else None, stop_string)
        self._add_turn(turn, completion, messages, request.tools, end)
        return response

    def episode(self, reward: float | None, parts: dict[str, float], *, truncated: bool) -> Episode:
        samples = [conversation.sample for conversation in self._conversations]
        if truncated:
            samples[-1] = replace(samples[-1], completion=replace(samples[-1].completion, truncated=True))
        return Episode(tuple(samples), self._last_text, self._added_messages, reward, parts, self._starts_in_thinking)

    def _prepare_tokens(self, request: TokenRequest) -> Turn:
        tokens = list(request.tokens)
        if not tokens:
            raise UserError("the prompt has no token ids")
        self._require_known_tokens(tokens)
        samples = [conversation.sample for conversation in self._conversations]
        continued = [index for index, sample in enumerate(samples) if _begins_with(tokens, sample)]
        if continued:
            index = max(reversed(continued), key=lambda index: len(samples[index]))
            return Turn(request, tokens, samples[index].images, index)
        if self._prompt.images and tokens[: len(self._prompt.tokens)] != self._prompt.tokens:
            raise UserError("a row with images can only be continued as it is, from its own token ids")
        return Turn(request, tokens, self._prompt.images)

    def _require_known_tokens(self, tokens: list[int]) -> None:
        """Refuses ids that would crash an engine. A padded model may itself sample some that its tokenizer lacks."""
        size = self._tokenizer.vocab_size
        unknown = [token for token in tokens if type(token) is not int or not 0 <= token < size]
        for token in unknown:
            was_sampled = any(token in conversation.sample.completion.tokens for conversation in self._conversations)
            if type(token) is not int or not was_sampled:
                raise UserError(
                    f"{token!r} is not a token id of the model, which has 0 to {size - 1}; use the model's tokenizer"
                )

    def _record_tokens(self, turn: Turn, completion: Completion) -> ChatResponse:
        """Adds a turn in token ids. For rewards and readers, all that is new in its prompt is one user message."""
        if turn.conversation_index is not None:
            num_known = len(self._conversations[turn.conversation_index].sample)
        else:
            num_known = len(self._prompt.tokens) if turn.tokens == self._prompt.tokens else 0
        if new_text := self._tokenizer.decode(turn.tokens[num_known:], []).strip():
            self._added_messages.append({"role": "user", "content": new_text})
        self._last_text = self._tokenizer.text_after(turn.tokens, completion.tokens)
        self._starts_in_thinking = self._tokenizer.opens_thinking(turn.tokens)
        response = _response(self._last_text, (), turn, completion)
        self._added_messages.append(response.message())
        self._add_turn(turn, completion, [], [], TurnEnd(None, None))
        return response

    def _add_turn(
        self, turn: Turn, completion: Completion, messages: Messages, tools: ToolSchemas, end: TurnEnd
    ) -> None:
        if turn.conversation_index is None:
            sample = Sample(turn.tokens, replace(completion, loss_mask=[True] * len(completion.tokens)), turn.images)
            self._conversations.append(_Conversation(messages, tools, sample, end))
        else:
            sample = _extended(self._conversations[turn.conversation_index].sample, turn.tokens, completion)
            self._conversations[turn.conversation_index] = _Conversation(messages, tools, sample, end)
        self.num_turns += 1

    def _content_and_calls(self, tools: ToolSchemas, truncated: bool) -> tuple[str, tuple[ToolCall, ...]]:
        """Splits the last completion. Without tools, what looks like a call is text."""
        if not tools:
            return self._last_text, ()
        parser = self._tokenizer.call_parser
        content, calls = parser.parse(
            self._last_text, tools, starts_in_thinking=self._starts_in_thinking, truncated=truncated
        )
        return content, parser.with_ids(calls, self.num_turns)

    def _continuation(self, index: int, request: ChatRequest) -> Turn | None:
        """Returns the request as the next turn of a conversation, or None if it is not that."""
        conversation = self._conversations[index]
        num_known = len(conversation.messages)
        new_messages = request.messages[num_known:]
        if conversation.tools != request.tools or not num_known or not new_messages:
            return None
        if _common_prefix_length(conversation.messages, request.messages) < num_known:
            return None
        between = self._tokenizer.between_turns(request.messages, num_known, request.tools, conversation.end)
        if between is None:
            return None
        sample = conversation.sample
        return Turn(request, sample.prompt + sample.completion.tokens + between, sample.images, index)


def _response(content: str, calls: tuple[ToolCall, ...], turn: Turn, completion: Completion) -> ChatResponse:
    """Returns the response with lists of its own, since the workflow may change them."""
    tokens = list(completion.tokens)
    return ChatResponse(content, calls, completion.truncated, len(turn.tokens), tokens, list(completion.logprobs))


def _begins_with(tokens: list[int], sample: Sample) -> bool:
    num_prompt = len(sample.prompt)
    return tokens[num_prompt : len(sample)] == sample.completion.tokens and tokens[:num_prompt] == sample.prompt


def _until_stop_token(completion: Completion, stop_token_ids: tuple[int, ...]) -> Completion:
    """Returns the completion as an engine would have ended it, had it known of these stop tokens."""
    ends = (index + 1 for index, token in enumerate(completion.tokens) if token in stop_token_ids)
    if (length := next(ends, None)) is None:
        return completion
    routes = completion.routes
    if routes:
        bytes_per_token = routes.num_layers * routes.top_k * np.dtype(routes.dtype).itemsize
        num_dropped_bytes = (len(completion.tokens) - length) * bytes_per_token
        routes = replace(routes, data=routes.data[: len(routes.data) - num_dropped_bytes])
    return replace(
        completion,
        tokens=completion.tokens[:length],
        logprobs=completion.logprobs[:length],
        kept_counts=completion.kept_counts and completion.kept_counts[:length],
        routes=routes,
        truncated=False,
    )


def _extended(sample: Sample, turn_tokens: list[int], completion: Completion) -> Sample:
    """Returns the sample with another turn. The tokens between the model's turns are not learned."""
    earlier = sample.completion
    between = turn_tokens[len(sample) :]
    kept_counts = None
    if earlier.kept_counts and completion.kept_counts:
        kept_counts = earlier.kept_counts + [0] * len(between) + completion.kept_counts
    joined = replace(
        completion,
        tokens=earlier.tokens + between + completion.tokens,
        logprobs=earlier.logprobs + [0.0] * len(between) + completion.logprobs,
        loss_mask=(earlier.loss_mask or []) + [False] * len(between) + [True] * len(completion.tokens),
        kept_counts=kept_counts,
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
