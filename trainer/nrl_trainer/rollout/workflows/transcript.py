"""An episode's tokens. A conversation goes on from the ids that the engine sampled, never from their text."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from nrl_api.errors import UserError
from nrl_trainer import arrays
from nrl_trainer.experience import Episode, Messages, Prompt
from nrl_trainer.rollout.workflows.history import Entry, History, TurnEntries, completion_entries, entries_of
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, TokenRequest, TurnRequest
from nrl_trainer.rollout.workflows.template import TurnEnd, TurnTokenizer
from nrl_trainer.rollout.workflows.tool_calls import ToolCall, ToolSchemas
from nrl_trainer.rollout.workflows.turn_tree import Conversation, RecordedTurn, samples_of
from nrl_trainer.samples import Completion, Images


@dataclass(frozen=True)
class Turn:
    """A request in tokens."""

    request: TurnRequest
    tokens: Sequence[int]  # All that the model reads.
    images: Images = ()
    parent: RecordedTurn | None = None  # The turn that it continues, if it begins no conversation.
    new_messages: Messages = field(default_factory=list)  # Those that the parent's conversation lacks.
    entries: list[Entry] = field(default_factory=list)  # Of its messages, from the parent's completion on.


class Transcript:
    """The turns of one try of an episode, which become its training samples."""

    def __init__(self, tokenizer: TurnTokenizer, prompt: Prompt, prompt_messages: Messages) -> None:
        self._tokenizer = tokenizer.for_row(prompt.columns)
        self._prompt = prompt
        self._prompt_messages = prompt_messages
        self._turns: list[RecordedTurn] = []
        self._added_messages: Messages = []
        self._last_text = ""
        self._starts_in_thinking = False

    @property
    def num_turns(self) -> int:
        return len(self._turns)

    def prepare(self, request: TurnRequest) -> Turn:
        """Returns the request's tokens. It continues an earlier turn if it begins with that turn's conversation."""
        if isinstance(request, TokenRequest):
            return self._prepare_tokens(request)
        continuations = self._by_meaning(request) if request.match_by_meaning else self._by_messages(request)
        if turn := next(continuations, None):
            return turn
        tokens = self._first_turn(request)
        return Turn(request, tokens, self._prompt.images, None, request.messages, entries_of(request.messages))

    def record(self, turn: Turn, completion: Completion) -> ChatResponse:
        """Adds the engine's completion of a turn, and returns it as the workflow gets it."""
        request = turn.request
        self._starts_in_thinking = self._tokenizer.opens_thinking(turn.tokens)
        if isinstance(request, TokenRequest):
            return self._record_tokens(turn, _until_stop_token(completion, request.stop_token_ids))
        text = self._tokenizer.decode(completion.tokens, request.tools)
        stop_string = min((stop for stop in request.stop if stop in text), key=text.index, default=None)
        self._last_text = self._tokenizer.completion_text(text.partition(stop_string)[0] if stop_string else text)
        content, calls = self._content_and_calls(request.tools, completion.truncated)
        response = replace(self._response(turn, completion), content=content, tool_calls=calls, stop_string=stop_string)

        earlier = turn.parent.conversation if turn.parent else None
        messages = [*(earlier.messages if earlier else ()), *turn.new_messages, copy.deepcopy(response.message())]
        if earlier and request.match_by_meaning:
            num_known = len(earlier.messages)
        else:
            histories = [self._prompt_messages, *(conversation.messages for _, conversation in self._leaves())]
            num_known = max(_common_prefix_length(history, request.messages) for history in histories)
        self._added_messages += messages[num_known:]
        last_token = completion.tokens[-1]
        is_closed = self._tokenizer.is_hidden(last_token, request.tools) and not completion.truncated
        end = TurnEnd(last_token if is_closed else None, stop_string)
        entries = TurnEntries(turn.entries, completion_entries(response))
        self._add(turn, completion, Conversation(messages, earlier.tools if earlier else request.tools, end, entries))
        return response

    def episode(self, reward: float | None, parts: dict[str, float], *, truncated: bool) -> Episode:
        samples = samples_of(self._turns)
        if truncated:
            samples[-1] = replace(samples[-1], completion=replace(samples[-1].completion, truncated=True))
        return Episode(tuple(samples), self._last_text, self._added_messages, reward, parts, self._starts_in_thinking)

    def _first_turn(self, request: ChatRequest) -> Sequence[int]:
        if request.messages == self._prompt_messages and not request.tools:
            return self._prompt.tokens
        if self._prompt.images:
            raise UserError("a row with images can only be continued as it is, without tools or changed messages")
        if self._prompt_messages[0] in request.messages and self._tokenizer.is_prerendered(self._prompt_messages):
            raise UserError(
                "a prompt that has the chat template's marks already can only be continued as it is, without tools "
                "or changed messages"
            )
        return arrays.ints(self._tokenizer.first_turn(request.messages, request.tools))

    def _by_messages(self, request: ChatRequest) -> Iterator[Turn]:
        """Yields the request as the next turn of each conversation that its messages begin with, the latest first."""
        for parent, conversation in self._leaves():
            num_known = len(conversation.messages)
            if conversation.tools != request.tools or len(request.messages) <= num_known:
                continue
            if _common_prefix_length(conversation.messages, request.messages) == num_known:
                entries = entries_of(request.messages[num_known - 1 :])
                yield from self._continuation(request, parent, request.messages, entries)

    def _by_meaning(self, request: ChatRequest) -> Iterator[Turn]:
        """Yields the request as the next turn after each turn that its history has, the furthest first."""
        history = History(request.messages, request.tools)
        for start, parent, conversation in self._turns_in(history):
            completion = conversation.entries.completion
            if parent.children and start + len(completion) < history.assistant_end:
                continue  # What came after this turn has been edited.
            if new_messages := history.messages_after(completion, start):
                messages = conversation.messages + new_messages
                yield from self._continuation(request, parent, messages, history.entries[start:])
        # The client may have put a message of its own beside the model's, which reads as one turn with it.
        if any(first["role"] == second["role"] == "assistant" for first, second in pairwise(request.messages)):
            yield from self._by_messages(request)

    def _turns_in(self, history: History) -> list[tuple[int, RecordedTurn, Conversation]]:
        """Returns the turns that the history has, the furthest first, each with the entry where its completion is."""
        matches = []
        unvisited = [(0, turn) for turn in self._turns if turn.number == turn.root_number]
        while unvisited:
            start, turn = unvisited.pop()
            conversation = turn.conversation
            if not conversation or not history.has_turn(conversation.entries, start):
                continue
            if turn.number == turn.root_number and conversation.tools_by_name != history.tools:
                continue
            completion_start = start + len(conversation.entries.prompt)
            matches.append((completion_start, turn, conversation))
            unvisited += [(completion_start, child) for child in turn.children]
        return sorted(matches, key=lambda match: (match[0], match[1].number), reverse=True)

    def _continuation(
        self, request: ChatRequest, parent: RecordedTurn, messages: Messages, entries: list[Entry]
    ) -> Iterator[Turn]:
        """Yields the turn after `parent`, unless the template hides where that one ends."""
        conversation = parent.conversation
        assert conversation, "only a turn with messages is continued by messages"
        num_known = len(conversation.messages)
        between = self._tokenizer.between_turns(messages, num_known, conversation.tools, conversation.end)
        if between is not None:
            tokens = arrays.join_ints([parent.prompt, parent.completion.tokens, between])
            yield Turn(request, tokens, parent.images, parent, messages[num_known:], entries)

    def _leaves(self) -> list[tuple[RecordedTurn, Conversation]]:
        """Returns the last turn of each conversation in messages, the one that began last first."""
        leaves = [(turn, turn.conversation) for turn in self._turns if turn.conversation and not turn.children]
        return sorted(leaves, key=lambda leaf: (leaf[0].root_number, leaf[0].number), reverse=True)

    def _content_and_calls(self, tools: ToolSchemas, truncated: bool) -> tuple[str, tuple[ToolCall, ...]]:
        """Splits the last completion. Without tools, what looks like a call is text."""
        if not tools:
            return self._last_text, ()
        parser = self._tokenizer.call_parser
        content, calls = parser.parse(
            self._last_text, tools, starts_in_thinking=self._starts_in_thinking, truncated=truncated
        )
        return content, parser.with_ids(calls, self.num_turns)

    def _prepare_tokens(self, request: TokenRequest) -> Turn:
        given_tokens = list(request.tokens)
        if not given_tokens:
            raise UserError("the prompt has no token ids")
        self._require_known_tokens(given_tokens)
        tokens = arrays.ints(given_tokens)
        for turn in sorted(self._turns, key=lambda turn: (turn.num_tokens, turn.number), reverse=True):
            if turn.is_start_of(tokens):
                return Turn(request, tokens, turn.images, turn)
        if self._prompt.images and tokens[: len(self._prompt.tokens)] != self._prompt.tokens:
            raise UserError("a row with images can only be continued as it is, from its own token ids")
        return Turn(request, tokens, self._prompt.images)

    def _require_known_tokens(self, tokens: list[int]) -> None:
        """Refuses ids that would crash an engine. A padded model may itself sample some that its tokenizer lacks."""
        size = self._tokenizer.vocab_size
        unknown = [token for token in tokens if type(token) is not int or not 0 <= token < size]
        sampled = {token for turn in self._turns for token in turn.completion.tokens} if unknown else set()
        for token in unknown:
            if type(token) is not int or token not in sampled:
                raise UserError(
                    f"{token!r} is not a token id of the model, which has 0 to {size - 1}; use the model's tokenizer"
                )

    def _record_tokens(self, turn: Turn, completion: Completion) -> ChatResponse:
        """Adds a turn in token ids. For rewards and readers, all that is new in its prompt is one user message."""
        if turn.parent:
            num_known = turn.parent.num_tokens
        else:
            num_known = len(self._prompt.tokens) if turn.tokens == self._prompt.tokens else 0
        if new_text := self._tokenizer.decode(turn.tokens[num_known:], []).strip():
            self._added_messages.append({"role": "user", "content": new_text})
        self._last_text = self._tokenizer.text_after(turn.tokens, completion.tokens)
        response = self._response(turn, completion)
        self._added_messages.append(response.message())
        self._add(turn, completion, None)
        return response

    def _response(self, turn: Turn, completion: Completion) -> ChatResponse:
        """Returns the last completion as text. The lists are its own, since the workflow may change them."""
        return ChatResponse(
            self._last_text,
            truncated=completion.truncated,
            prompt_tokens=len(turn.tokens),
            tokens=list(completion.tokens),
            logprobs=list(completion.logprobs),
            starts_in_thinking=self._starts_in_thinking,
        )

    def _add(self, turn: Turn, completion: Completion, conversation: Conversation | None) -> None:
        root_number = turn.parent.root_number if turn.parent else self.num_turns
        recorded = RecordedTurn(self.num_turns, root_number, turn.tokens, completion, turn.images, conversation)
        if turn.parent:
            turn.parent.children.append(recorded)
        self._turns.append(recorded)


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


def _common_prefix_length(first: Messages, second: Messages) -> int:
    """Returns how many messages both begin with."""
    for index, (first_message, second_message) in enumerate(zip(first, second, strict=False)):
        if first_message != second_message and _normalized(first_message) != _normalized(second_message):
            return index
    return min(len(first), len(second))


def _normalized(message: dict[str, Any]) -> object:
    """Returns what counts of a message. Clients send the model's back trimmed, with other call ids or more keys."""
    content = message.get("content") or ""
    if message["role"] == "assistant" and isinstance(content, str):
        content = content.strip()
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return message["role"], content, functions
