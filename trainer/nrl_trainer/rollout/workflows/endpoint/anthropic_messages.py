"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from nrl_api.schema.base import Json
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.endpoint import api
from nrl_trainer.rollout.workflows.endpoint.api import ApiCall, ApiError, CallContext, RequestBody, SupportedValues
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse
from nrl_trainer.rollout.workflows.tool_calls import ToolCall

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
_SIGNATURE = "nrl"  # Clients drop a thinking block that has none.


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


_Texts = Annotated[list[Annotated[_Text, Field(discriminator="type")]], BeforeValidator(_as_blocks)]


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []
    is_error: bool | None = None

    def for_templates(self) -> Json:
        text = api.joined_blocks([block.text for block in self.content])
        if self.is_error and "error" not in text.lower():  # No template has a place for the flag.
            text = f"Error: {text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)]

    def parts(self) -> Messages:
        """Returns a message for each block, with the results first."""
        results = [block.for_templates() for block in self.content if isinstance(block, _ToolResult)]
        others: Messages = []
        for block in self.content:
            if isinstance(block, _Text):
                others.append({"role": self.role, "content": block.text})
            elif isinstance(block, _Thinking):
                others.append({"role": "assistant", REASONING: block.thinking})
            elif isinstance(block, _ToolUse):
                call = ToolCall(block.name, block.input, id=block.id)
                others.append({"role": "assistant", "tool_calls": [call.as_dict()]})
        return results + others or [{"role": self.role, "content": ""}]


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Json | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> "_Tool":
        if self.input_schema is None:
            raise ValueError(f"the model does not know Anthropic's own tools; give {self.name} an input_schema")
        return self


class _Body(RequestBody):
    supported_values: ClassVar[SupportedValues] = {
        "tool_choice.type": ("auto", "none"),
        "output_config.format": (),
        "output_format": (),
        "mcp_servers": ([],),
        "container": (),
    }

    messages: list[_Message] = Field(min_length=1)
    system: _Texts = Field(default_factory=list)
    tools: list[_Tool] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: api.StopStrings | None = None

    def chat_request(self) -> ChatRequest:
        parts = [{"role": "system", "content": block.text} for block in self.system]
        parts += [part for message in self.messages for part in message.parts()]
        offered = () if self.extra_field("tool_choice.type") == "none" else self.tools or ()
        tools = [api.function_tool(tool.name, tool.description, tool.input_schema) for tool in offered]
        stop = tuple(self.stop_sequences or ())
        return ChatRequest(api.merged_messages(parts), tools, self.max_tokens, stop, match_by_meaning=True)


class MessagesCall(ApiCall):
    """A request to `/v1/messages`."""

    out_of_room_words = "prompt is too long"

    def __init__(self, body: bytes, context: CallContext) -> None:
        self._body = _Body.model_validate_json(body)
        super().__init__(self._body, context)

    def chat_request(self) -> ChatRequest:
        if self._body.messages[-1].role == "assistant":
            raise ApiError(400, "messages: the assistant's turn cannot be prefilled; end with a message of the user")
        return self._body.chat_request()

    def response_body(self, response: ChatResponse) -> Json:
        blocks = self._blocks(response)
        reason = _stop_reason(response, blocks)
        return self._empty_message() | {
            "content": blocks,
            "stop_reason": reason,
            "stop_sequence": response.stop_string if reason == "stop_sequence" else None,
            "usage": _usage(response),
        }

    def opening_events(self) -> str:
        return api.event({"type": "message_start", "message": self._empty_message()})

    def keep_alive_event(self) -> str:
        return api.event({"type": "ping"})

    def closing_events(self, response: ChatResponse) -> str:
        message = self.response_body(response)
        events = [
            data | {"index": index} for index, block in enumerate(message["content"]) for data in _block_events(block)
        ]
        delta = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        events += [{"type": "message_delta", "delta": delta, "usage": message["usage"]}, {"type": "message_stop"}]
        return "".join(map(api.event, events))

    def error_event(self, error: ApiError) -> str:
        return api.event(anthropic_error(error))

    def _empty_message(self) -> Json:
        return {
            "id": f"msg_{self._context.id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(ChatResponse()),
        }

    def _blocks(self, response: ChatResponse) -> list[Json]:
        """Returns the content. A client that has not asked for thinking may take the first block to be text."""
        message = response.message_with_thinking_apart()
        blocks = []
        if REASONING in message and self._body.extra_field("thinking.type") not in (None, "disabled"):
            blocks.append({"type": "thinking", "thinking": message[REASONING], "signature": _SIGNATURE})
        if message["content"] or "tool_calls" not in message:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        return blocks


class CountTokensCall(MessagesCall):
    """A request to `/v1/messages/count_tokens`."""

    def __init__(self, body: bytes, context: CallContext) -> None:
        super().__init__(body, context)
        self.streams = False

    def chat_request(self) -> ChatRequest:
        return replace(self._body.chat_request(), only_counts=True)

    def response_body(self, response: ChatResponse) -> Json:
        return {"input_tokens": response.prompt_tokens}


def anthropic_error(error: ApiError) -> Json:
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": str(error)}}


def _stop_reason(response: ChatResponse, blocks: list[Json]) -> str:
    if response.truncated:
        return "model_context_window_exceeded" if response.is_out_of_room else "max_tokens"
    if blocks[-1]["type"] == "tool_use":
        return "tool_use"
    return "stop_sequence" if response.stop_string else "end_turn"


def _usage(response: ChatResponse) -> Json:
    return {
        "input_tokens": response.prompt_tokens,
        "output_tokens": response.completion_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
    }


def _block_events(block: Json) -> Iterator[Json]:
    if block["type"] == "thinking":
        emptied: Json = {"thinking": "", "signature": ""}
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in emptied]
    elif block["type"] == "text":
        emptied = {"text": ""}
        deltas = [{"type": "text_delta", "text": block["text"]}]
    else:
        emptied = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"], ensure_ascii=False)}]
    yield {"type": "content_block_start", "content_block": block | emptied}
    for delta in deltas:
        yield {"type": "content_block_delta", "delta": delta}
    yield {"type": "content_block_stop"}
