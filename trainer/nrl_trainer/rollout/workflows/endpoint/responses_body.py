"""The body of a request to OpenAI's Responses API. Each item of its input becomes one message."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from nrl_api.schema.base import Json
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.endpoint import api
from nrl_trainer.rollout.workflows.endpoint.api import ApiError, RequestBody, SupportedValues
from nrl_trainer.rollout.workflows.endpoint.stored_responses import StoredResponses
from nrl_trainer.rollout.workflows.tool_calls import ToolCall

CUSTOM_ARGUMENT = "input"  # A custom tool takes free text. Models know only functions, so this is its one argument.


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content or []


def _as_items(value: Any) -> Any:
    """Returns the input as items that all have a type, which a message and a reference may leave out."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [
        item | {"type": "message" if "role" in item else "item_reference"}
        if isinstance(item, dict) and not item.get("type")
        else item
        for item in items
    ]


def _function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


_Texts = Annotated[list[Annotated[_Text, Field(discriminator="type")]], BeforeValidator(_as_parts)]


class _Tool(BaseModel):
    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None

    def schema_as(self, name: str) -> Json:
        if self.type == "function":
            return api.function_tool(name, self.description, self.parameters)
        grammar = (self.format or {}).get("definition")
        argument = {"type": "string", "description": f"Text in this grammar:\n{grammar}" if grammar else "Free text."}
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]}
        return api.function_tool(name, self.description, parameters)


class _Namespace(BaseModel):
    type: Literal["namespace"]
    name: str
    tools: list[_Tool]


class _HostedTool(BaseModel):
    """One of those that Codex offers unasked."""

    type: Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


_AnyTool = Annotated[_Tool | _Namespace | _HostedTool, Field(discriminator="type")]


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the client knows it, and its schema for the model."""

    name: str
    namespace: str | None
    is_custom: bool
    schema: Json


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts

    def for_templates(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": api.joined_blocks([part.text for part in self.content])}


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: _Texts = []

    def for_templates(self) -> Json:
        return {"role": "assistant", REASONING: api.joined_blocks([part.text for part in self.content])}


class _Call(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def for_templates(self) -> Json:
        is_custom = self.type == "custom_tool_call"
        arguments = {CUSTOM_ARGUMENT: self.input} if is_custom else api.parsed_arguments(self.arguments)
        call = ToolCall(_function_name(self.namespace, self.name), arguments, id=self.call_id)
        return {"role": "assistant", "tool_calls": [call.as_dict()]}


class _Output(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Texts

    def for_templates(self) -> Json:
        content = api.joined_blocks([part.text for part in self.output])
        return {"role": "tool", "tool_call_id": self.call_id, "content": content}


class _Reference(BaseModel):
    type: Literal["item_reference"]
    id: str


class _AdditionalTools(BaseModel):
    type: Literal["additional_tools"]
    tools: list[_AnyTool]


_Item = Annotated[_Message | _Reasoning | _Call | _Output | _Reference | _AdditionalTools, Field(discriminator="type")]


class ResponsesBody(RequestBody):
    """The body of a request to `/v1/responses`."""

    supported_values: ClassVar[SupportedValues] = {
        "tool_choice": ("auto", "none"),
        "text.format": ({"type": "text"},),
        "top_logprobs": (0,),
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }

    input: Annotated[list[_Item], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    tools: list[_AnyTool] | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    previous_response_id: str | None = None
    store: bool | None = None

    def parts(self, stored: StoredResponses) -> Messages:
        """Returns a message for each item of the conversation, with those of the previous response."""
        parts = []
        if self.previous_response_id:
            if self.previous_response_id not in stored.conversations:
                message = "previous_response_id: this episode has stored no such response; send the history as input"
                raise ApiError(400, message, code="previous_response_not_found", param="previous_response_id")
            parts += stored.conversations[self.previous_response_id]
        referenced: set[str] = set()  # Each only once, or a small body could stand for a huge one.
        for index, item in enumerate(self.input):
            if isinstance(item, _Reference):
                if item.id not in stored.items or item.id in referenced:
                    message = f"input.{index}.id: it is repeated, or not stored in this episode; send the item itself"
                    raise ApiError(400, message, param="input")
                referenced.add(item.id)
                parts.append(stored.items[item.id])
            elif not isinstance(item, _AdditionalTools):
                parts.append(item.for_templates())
        return parts

    def offered_tools(self) -> dict[str, OfferedTool]:
        """Returns the tools by the names under which the model calls them."""
        offered = {}
        for entry in self._all_tools():
            if isinstance(entry, _HostedTool):
                continue
            namespace = entry.name if isinstance(entry, _Namespace) else None
            for tool in entry.tools if isinstance(entry, _Namespace) else [entry]:
                name = _function_name(namespace, tool.name)
                offered[name] = OfferedTool(tool.name, namespace, tool.type == "custom", tool.schema_as(name))
        return offered

    def hosted_tools(self) -> list[str]:
        return [tool.type for tool in self._all_tools() if isinstance(tool, _HostedTool)]

    def _all_tools(self) -> Iterator[_Tool | _Namespace | _HostedTool]:
        yield from self.tools or ()
        for item in self.input:
            if isinstance(item, _AdditionalTools):
                yield from item.tools
