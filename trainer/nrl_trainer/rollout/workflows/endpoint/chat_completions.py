"""OpenAI's chat completions, as JSON."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from nrl_api.schema.base import Json
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse

# Clients send these unasked, so refusing them would shut most out. Obeying them would have the model sample from
# another distribution than the one that the trainer learns.
IGNORED_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "logit_bias",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
# With any other value of these, the response would not be what was asked for.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "functions": (),
}
_Stop = Annotated[str, Field(min_length=1)]


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None

    def for_templates(self) -> Json:
        """Returns the message for a chat template, which takes arguments as an object and has no role developer."""
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        message: Json = {"role": "system" if self.role == "developer" else self.role, "content": text}
        for call in self.tool_calls or ():
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments or "{}")}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message | self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)


class _Tool(BaseModel):
    type: Literal["function"]
    function: Json


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatCompletionRequest(BaseModel):
    """The body of a request."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: _Stop | list[_Stop] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def extra_fields(self) -> Json:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}

    @model_validator(mode="after")
    def _require_supported_values(self) -> "ChatCompletionRequest":
        for key, allowed in _SUPPORTED_VALUES.items():
            if key in self.extra_fields and self.extra_fields[key] not in allowed:
                advice = f"give {' or '.join(map(json.dumps, allowed))}" if allowed else "leave it out"
                raise ValueError(f"{key} is not supported like this while the model is trained; {advice}")
        return self

    def chat_request(self) -> ChatRequest:
        tools = (
            [] if self.extra_fields.get("tool_choice") == "none" else [tool.model_dump() for tool in self.tools or ()]
        )
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        messages = [message.for_templates() for message in self.messages]
        return ChatRequest(messages, tools, self.max_completion_tokens or self.max_tokens, stop)


def chat_completion(response: ChatResponse, model: str) -> Json:
    """Returns the body of the response."""
    message = response.message()
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    reason = "tool_calls" if "tool_calls" in message else "stop"
    if response.truncated:
        reason = "length"
    counts = {"prompt_tokens": response.prompt_tokens, "completion_tokens": response.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": counts | {"total_tokens": sum(counts.values())},
    }


def stream_chunks(completion: Json, body: ChatCompletionRequest) -> Iterator[Json]:
    """Yields the events of a streamed response. The engines do not stream, so the first has all of the text."""
    header = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    (choice,) = completion["choices"]
    delta: dict[str, Any] = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    yield header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield header | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if body.stream_options and body.stream_options.include_usage:
        yield header | {"choices": [], "usage": completion["usage"]}
