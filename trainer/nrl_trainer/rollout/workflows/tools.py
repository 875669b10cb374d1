"""Plain Python functions as the model's tools. A call's result, or its own error, goes back to the model as text."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.rollout.workflows.tool_calls import ToolCall

Tool = Callable[..., Any]


class Toolbox:
    """The tools that one call of `chat` offers the model."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.schemas = [_schema(tool) for tool in tools]
        self._tools = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, tools, strict=True)}
        if len(self._tools) < len(tools):
            raise UserError("two tools have the same name; rename one of them")

    def bind(self, call: ToolCall) -> Callable[[], Any]:
        """Returns the tool that the call names, with its arguments."""
        if call.error:
            raise ValueError(call.error)
        if call.name not in self._tools:
            raise ValueError(f"there is no tool {call.name}; the tools are {', '.join(self._tools)}")
        return partial(self._tools[call.name], **call.arguments)


def result_message(call: ToolCall, result: object) -> dict[str, Any]:
    """Returns the message for what a tool returned or raised."""
    if isinstance(result, BaseException):
        result = f"Error: {type(result).__name__}: {result}"
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text}


def _schema(tool: Tool) -> dict[str, Any]:
    from transformers.utils import chat_template_utils

    try:
        schema: dict[str, Any] = chat_template_utils.get_json_schema(tool)
    except (
        chat_template_utils.DocstringParsingException,
        chat_template_utils.TypeHintParsingException,
        TypeError,
    ) as error:
        advice = "make it a function with type hints, and a docstring that lists its Args"
        name = getattr(tool, "__name__", tool)
        problem = one_line(f"the tool {name} cannot be described: {error}", 400)
        raise UserError(f"{problem}; {advice}") from None
    return schema
