"""Brings the ways in which people save tools and calls to them into OpenAI's, which chat templates take."""

import re
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.table import Row
from nrl_trainer.data.values import decode_nested, parse_json, whole_floats_as_ints, without_columnar_artifacts
from nrl_trainer.experience import Messages

Tools = list[dict[str, Any]]  # The JSON schema of each.
_LOOKS_LIKE_TOOLS = re.compile(r"""\s*\[\s*(\]\s*$|\{\s*["'])""")


def parse_tools(value: Any, column: str) -> Tools | None:
    """Returns the schemas in a cell, or None if it is empty or holds something else."""
    if isinstance(value, str):
        value = parse_json(value, column) if _LOOKS_LIKE_TOOLS.match(value) else decode_nested(value)
    if isinstance(value, dict) and ("function" in value or "parameters" in value):
        value = [value]
    schemas = [decode_nested(item) for item in value] if isinstance(value, list) else []
    if not schemas or not all(isinstance(schema, dict) for schema in schemas):
        return None
    return [_as_openai_tool(without_columnar_artifacts(schema)) for schema in schemas]


def tools_in_other_columns(row: Row) -> Tools | None:
    """Returns the tools in slime's `metadata.tools`, or in OpenAI's older `functions`.

    Columns of these names may hold anything, so only schemas with parameters count.
    """
    metadata = decode_nested(row.get("metadata"))
    in_metadata = metadata.get("tools") if isinstance(metadata, dict) else None
    for value in map(decode_nested, (in_metadata, row.get("functions"))):
        tools = parse_tools(value, "") if isinstance(value, list) else None
        if tools and any("parameters" in _function_of(tool) for tool in tools):
            return tools
    return None


def tool_name(tool: dict[str, Any]) -> str:
    return str(_function_of(tool).get("name", ""))


def parse_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """Returns the calls in a value that is one call or a list of them, also as JSON text."""
    calls = parse_json(value, where) if isinstance(value, str) else whole_floats_as_ints(value)
    if not isinstance(calls, list):
        calls = [calls]
    return [_parse_call(call, where) for call in calls]


def without_undeclared_nulls(messages: Messages, tools: Tools | None) -> Messages:
    """Drops each null argument that is no parameter of its tool. JSON that was exported from Arrow has such nulls."""
    if not tools:
        return messages
    schemas = {tool_name(tool): _function_of(tool).get("parameters") for tool in tools}

    def clean(call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        schema = schemas.get(name)
        if not (isinstance(schema, dict) and isinstance(arguments, dict)):
            return call
        declared = schema.get("properties", schema)
        kept = {key: value for key, value in arguments.items() if value is not None or key in declared}
        return call | {"function": {"name": name, "arguments": kept}}

    return [
        message | {"tool_calls": list(map(clean, message["tool_calls"]))} if message.get("tool_calls") else message
        for message in messages
    ]


def _function_of(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def _as_openai_tool(schema: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory saves the function alone, and Anthropic has another word for its parameters."""
    if "function" in schema or "name" not in schema:
        return schema
    function = {"parameters" if key == "input_schema" else key: item for key, item in schema.items() if key != "type"}
    return {"type": "function", "function": function}


def _parse_call(call: Any, where: str) -> dict[str, Any]:
    """Returns the call with an object of arguments. `ChatRenderer` makes them text if a template needs that."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(one_line(f"{where} has a tool call without a name: {call!r}", 300))
    name = function["name"]
    if not name.strip() or not name.isprintable():
        raise UserError(one_line(f"{where} calls a tool named {name!r}; give a name of printable text", 300))
    arguments = function.get("arguments") or function.get("input") or function.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"a tool call in {where}")
    call_id = {"id": call["id"]} if call.get("id") is not None else {}
    return call_id | {"type": "function", "function": {"name": name, "arguments": arguments}}
