"""Plain Python functions as the model's tools. Whatever goes wrong in a call goes back to the model as text."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.rollout.workflows.tool_calls import Call

Tool = Callable[..., Any]


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.schemas = [_schema(tool) for tool in tools]
        self._tools = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, tools, strict=True)}
        if len(self._tools) < len(tools):
            raise UserError("two tools have the same name; rename one of them")

    def bound(self, call: Call) -> Callable[[], Any]:
        if call.fault:
            raise ValueError(call.fault)
        if call.name not in self._tools:
            raise ValueError(f"there is no tool {call.name}; the tools are {', '.join(self._tools)}")
        return partial(self._tools[call.name], **call.arguments)


def result_of(call: Call, result: object) -> dict[str, Any]:
    """The message for what a tool returned or raised."""
    if isinstance(result, BaseException):
        result = f"Error: {type(result).__name__}: {result}"
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text}


def _schema(tool: Tool) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as library

    try:
        schema: dict[str, Any] = library.get_json_schema(tool)
    except (library.DocstringParsingException, library.TypeHintParsingException, TypeError) as error:
        way_out = "make it a function with type hints, and a docstring that lists its Args"
        name = getattr(tool, "__name__", tool)
        raise UserError(f"{one_line(f'the tool {name} cannot be described: {error}', 400)}; {way_out}") from None
    return schema
