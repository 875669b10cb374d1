"""OpenAI's chat completions."""

import json
import time
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from nrl_api.schema.base import Json
from nrl_trainer.rollout.workflows.endpoint import api
from nrl_trainer.rollout.workflows.endpoint.api import ApiCall, ApiError, CallContext, RequestBody, SupportedValues
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse


class _Part(BaseModel):
    # Libraries that serve many providers send earlier thoughts back as parts of the content.
    type: Literal["text", "thinking", "redacted_thinking", "reasoning"]
    text: str = ""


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
        """Returns the message for a chat template, which takes arguments as an object and has no role developer."""
        if isinstance(self.content, list):
            texts = [part.text for part in self.content if part.type == "text"]
        else:
            texts = [self.content or ""]
        role = "system" if self.role == "developer" else self.role
        content = "".join(map(api.without_billing_header, texts) if role == "system" else texts)
        message: Json = {"role": role, "content": content}
        for call in self.tool_calls or ():
            function = {"name": call.function.name, "arguments": api.parsed_arguments(call.function.arguments)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message | self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)


class _Tool(BaseModel):
    type: Literal["function"]
    function: Json


class _Body(RequestBody):
    supported_values: ClassVar[SupportedValues] = {
        "n": (1,),
        "logprobs": (False,),
        "tool_choice": ("auto", "none"),
        "response_format": ({"type": "text"},),
        "functions": (),
    }

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: api.StopString | api.StopStrings | None = None


class ChatCompletionsCall(ApiCall):
    """A request to `/v1/chat/completions`. That API has no place for thinking, which stays in the content."""

    max_empty_responses = 32  # A workflow may count on empty completions until its own loop ends.
    out_of_room_words = "This model's maximum context length is reached"

    def __init__(self, body: bytes, context: CallContext) -> None:
        self._body = _Body.model_validate_json(body)
        super().__init__(self._body, context)

    def chat_request(self) -> ChatRequest:
        body = self._body
        tools = [] if body.extra_field("tool_choice") == "none" else [tool.model_dump() for tool in body.tools or ()]
        stop = (body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ())
        messages = [message.for_templates() for message in body.messages]
        return ChatRequest(messages, tools, body.max_completion_tokens or body.max_tokens, stop, match_by_meaning=True)

    def response_body(self, response: ChatResponse) -> Json:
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
            "id": f"chatcmpl-{self._context.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._context.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }

    def opening_events(self) -> str:
        return ""

    def keep_alive_event(self) -> str:
        return ": waiting\n\n"

    def closing_events(self, response: ChatResponse) -> str:
        completion = self.response_body(response)
        header = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        (choice,) = completion["choices"]
        delta: dict[str, Any] = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        chunks = [
            header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            header | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        ]
        if self._body.extra_field("stream_options.include_usage"):
            chunks.append(header | {"choices": [], "usage": completion["usage"]})
        return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])

    def error_event(self, error: ApiError) -> str:
        return f"data: {json.dumps(api.openai_error(error))}\n\n"
