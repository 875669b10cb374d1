"""Brings the ways in which people save tools and calls to them into OpenAI's, which chat templates take."""

import re
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.table import Row
from nrl_trainer.data.values import nested, parsed, with_integers, without_columnar_artifacts
from nrl_trainer.experience import Messages

Tools = list[dict[str, Any]]
_LIKE_TOOLS = re.compile(r"""\s*\[\s*(\]\s*$|\{\s*["'])""")


def tools_of(value: Any, column: str) -> Tools | None:
    """None also where a column of that name holds something other than schemas."""
    if isinstance(value, str):
        value = parsed(value, column) if _LIKE_TOOLS.match(value) else nested(value)
    is_one_schema = isinstance(value, dict) and ("function" in value or "parameters" in value)
    listed = [value] if is_one_schema else value
    schemas = [nested(item) for item in listed] if isinstance(listed, list) else []
    if not schemas or not all(isinstance(schema, dict) for schema in schemas):
        return None
    return [_as_function(without_columnar_artifacts(schema)) for schema in schemas]


def tools_elsewhere(row: Row) -> Tools | None:
    """Those in slime's `metadata.tools`, or in OpenAI's older `functions`.

    Columns of these names may hold anything, so only schemas with parameters count.
    """
    metadata = nested(row.get("metadata"))
    for value in (metadata.get("tools") if isinstance(metadata, dict) else None, row.get("functions")):
        tools = tools_of(nested(value), "") if isinstance(nested(value), list) else None
        if tools and any("parameters" in _function_of(tool) for tool in tools):
            return tools
    return None


def name_of(tool: dict[str, Any]) -> str:
    return str(_function_of(tool).get("name", ""))


def calls_of(value: Any, place: str) -> list[dict[str, Any]]:
    """One call or a list of them, also as JSON text."""
    calls = parsed(value, place) if isinstance(value, str) else with_integers(value)
    return [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]


def without_foreign_nulls(messages: Messages, tools: Tools | None) -> Messages:
    """Drops each null argument that is no parameter of its tool. JSON that was exported from Arrow has such nulls."""
    if not tools:
        return messages
    parameters = {name_of(tool): _function_of(tool).get("parameters") for tool in tools}

    def cleaned(call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        schema = parameters.get(name)
        if not (isinstance(schema, dict) and isinstance(arguments, dict)):
            return call
        declared = schema.get("properties", schema)
        kept = {key: value for key, value in arguments.items() if value is not None or key in declared}
        return call | {"function": {"name": name, "arguments": kept}}

    return [
        message | {"tool_calls": list(map(cleaned, message["tool_calls"]))} if message.get("tool_calls") else message
        for message in messages
    ]


def _function_of(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def _as_function(schema: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory saves the function alone, and Anthropic has another word for its parameters."""
    if "function" in schema or "name" not in schema:
        return schema
    function = {"parameters" if key == "input_schema" else key: item for key, item in schema.items() if key != "type"}
    return {"type": "function", "function": function}


def _call(call: Any, place: str) -> dict[str, Any]:
    """The arguments become an object. `Chat` makes text of them again for a template that needs it."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(one_line(f"{place} has a tool call without a name: {call!r}", 300))
    if not function["name"].strip() or not function["name"].isprintable():
        raise UserError(
            one_line(f"{place} calls a tool named {function['name']!r}; give a name of printable text", 300)
        )
    arguments = function.get("arguments") or function.get("input") or function.get("parameters") or {}
    arguments = parsed(arguments, f"a tool call in {place}") if isinstance(arguments, str) else arguments
    named = {"id": call["id"]} if call.get("id") is not None else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
