"""What the server needs of each API, and what their translations share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from nrl_api.schema.base import Json
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.endpoint.stored_responses import StoredResponses
from nrl_trainer.rollout.workflows.history import PARAGRAPH_BREAK
from nrl_trainer.rollout.workflows.request_queue import OUT_OF_ROOM, ChatRequest, ChatResponse

# Clients send these unasked, so refusing them would shut most out. Obeying them would have the model sample from
# another distribution than the one that the trainer learns.
_SAMPLING_FIELDS = (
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
# Claude Code begins its system prompt with this line, which has a hash of the request.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
SupportedValues = Mapping[str, tuple[object, ...]]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
StopStrings = Annotated[list[StopString], Field(max_length=256)]  # The engine looks for each after every token.


class ApiError(Exception):
    """An error that the client gets in the shape of its API."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


class RequestBody(BaseModel):
    """A request's JSON. A field that is not declared is ignored, unless `supported_values` names it."""

    model_config = ConfigDict(extra="allow")
    # By the path of a field. With any other value, the response would not be what was asked for.
    supported_values: ClassVar[SupportedValues] = {}

    stream: bool | None = None

    def extra_field(self, path: str) -> Any:
        """Returns the value at a path such as `text.format`, or None."""
        value: Any = self.model_extra
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def require_supported_values(self) -> None:
        for path, allowed in self.supported_values.items():
            if self.extra_field(path) not in (None, *allowed):
                advice = f"give {' or '.join(map(json.dumps, allowed))}" if allowed else "leave it out"
                message = f"{path} is not supported like this while the model is trained; {advice}"
                raise ApiError(400, message, param=path)


@dataclass(frozen=True)
class CallContext:
    """What a call needs to know besides its body."""

    id: str  # A retry has the same.
    model: str
    stored_responses: StoredResponses  # Those of this episode.


class ApiCall(ABC):
    """One request in one API, which translates itself and its response. Events are in the wire format of SSE."""

    # An episode that is out of room gets so many empty completions, at which most agents stop, and then errors.
    max_empty_responses: ClassVar[int] = 1
    out_of_room_words: ClassVar[str] = "Your input exceeds the context window of this model"  # Clients look for them.

    def __init__(self, body: RequestBody, context: CallContext) -> None:
        body.require_supported_values()
        self.streams = bool(body.stream)
        self.sampling_fields = [key for key in _SAMPLING_FIELDS if body.extra_field(key) is not None]
        self.hosted_tools: list[str] = []  # The types of those that are left out, since only a provider can run them.
        self._context = context

    @abstractmethod
    def chat_request(self) -> ChatRequest: ...

    @abstractmethod
    def response_body(self, response: ChatResponse) -> Json: ...

    @abstractmethod
    def opening_events(self) -> str:
        """Returns the start of a stream, which can be sent before there is a completion."""

    @abstractmethod
    def keep_alive_event(self) -> str: ...

    @abstractmethod
    def closing_events(self, response: ChatResponse) -> str:
        """Returns the rest of a stream. The engines do not stream, so each part of the completion comes whole."""

    @abstractmethod
    def error_event(self, error: ApiError) -> str:
        """Returns the end of a stream that has failed after its start."""

    def out_of_room_error(self) -> ApiError:
        return ApiError(400, f"{self.out_of_room_words}: {OUT_OF_ROOM}", code="context_length_exceeded")


def event(data: Json) -> str:
    """Returns an event that is named after its type."""
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def openai_error(error: ApiError) -> Json:
    return {"error": {"message": str(error), "type": "invalid_request_error", "param": error.param, "code": error.code}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """Returns a tool as chat templates take it. Some of them fail on one without a description or properties."""
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": schema}}


def parsed_arguments(text: str) -> Any:
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The arguments of a call are not JSON: {error}", param="messages") from None


def without_billing_header(system_prompt: str) -> str:
    return _BILLING_HEADER.sub("", system_prompt)


def joined_blocks(texts: Sequence[str]) -> str:
    return PARAGRAPH_BREAK.join(text for text in texts if text)


def merged_messages(parts: Messages) -> Messages:
    """Returns a message for each turn of a speaker, from one for each block or item, as chat templates need them.

    Many take a system message only at the start, so a later one becomes the user's. Many show a result without its
    id, so results are put into the order of their calls.
    """
    start = next((index for index, part in enumerate(parts) if part["role"] != "system"), len(parts))
    system_prompt = joined_blocks([without_billing_header(part["content"]) for part in parts[:start]])
    messages: Messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    calls: list[Json] = []
    for role, consecutive in groupby(parts[start:], lambda part: "user" if part["role"] == "system" else part["role"]):
        run = list(consecutive)
        if role == "tool":
            messages += _results_of(calls, run)
            continue
        message = {"role": role, "content": joined_blocks([part.get("content", "") for part in run])}
        if thought := joined_blocks([part.get(REASONING, "") for part in run]):
            message[REASONING] = thought
        if role == "assistant" and (calls := [call for part in run for call in part.get("tool_calls", ())]):
            message["tool_calls"] = calls
        messages.append(message)
    if not messages:
        raise ApiError(400, "The request has no messages; give at least one")
    return messages


def _results_of(calls: list[Json], results: Messages) -> Messages:
    """Returns the results in the order of the calls, each with the name of its tool, which some templates write."""
    names = {call["id"]: call["function"]["name"] for call in calls}
    positions = {call_id: position for position, call_id in enumerate(names)}
    ordered = sorted(results, key=lambda result: positions.get(result["tool_call_id"], len(positions)))
    return [result | {"name": names.get(result["tool_call_id"], "unknown")} for result in ordered]
