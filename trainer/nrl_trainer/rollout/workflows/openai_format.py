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
IGNORED = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# An answer would not be what these ask for, with any other value.
_ONLY: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "functions": (),
}
_Stop = Annotated[str, Field(min_length=1)]


class _Part(BaseModel):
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
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None

    def for_templates(self) -> Json:
        """They take a call's arguments as an object, and few know the role developer."""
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


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: _Stop | list[_Stop] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def others(self) -> Json:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}

    @model_validator(mode="after")
    def _can_be_kept(self) -> "Body":
        for key, allowed in _ONLY.items():
            if key in self.others and self.others[key] not in allowed:
                way_out = f"give {' or '.join(map(json.dumps, allowed))}" if allowed else "leave it out"
                raise ValueError(f"{key} is not supported like this while the model is trained; {way_out}")
        return self

    def question(self) -> ChatRequest:
        tools = [] if self.others.get("tool_choice") == "none" else [tool.model_dump() for tool in self.tools or ()]
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        messages = [message.for_templates() for message in self.messages]
        return ChatRequest(messages, tools, self.max_completion_tokens or self.max_tokens, stop)


def completion(answer: ChatResponse, model: str) -> Json:
    message = answer.message()
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    reason = "length" if answer.truncated else "tool_calls" if "tool_calls" in message else "stop"
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.reply_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": counts | {"total_tokens": sum(counts.values())},
    }


def chunks(whole: Json, body: Body) -> Iterator[Json]:
    """The engines give only whole replies, so the first has all of it."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    (choice,) = whole["choices"]
    delta: dict[str, Any] = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(delta["tool_calls"])]
    yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if body.stream_options and body.stream_options.include_usage:
        yield head | {"choices": [], "usage": whole["usage"]}
