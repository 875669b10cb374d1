"""Turns OpenEnv's observations into text for the model, and the model's completions into OpenEnv's actions."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nrl_api.schema.base import Json

_METADATA = "metadata"  # Every action and observation has it. It is for the trainer, and may hold the solution.
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class ActionFormat:
    """How a completion becomes an action, going by the action's JSON schema."""

    schema: Json

    @property
    def fields(self) -> Json:
        return {name: field for name, field in self.schema.get("properties", {}).items() if name != _METADATA}

    @property
    def is_tool_call(self) -> bool:
        """Whether the server has MCP tools. Some such servers declare the base class, which has no fields."""
        return not self.fields or self.fields.keys() >= {"tool_name", "arguments"}

    @property
    def text_field(self) -> str | None:
        """The field that takes the whole completion, if the action needs only one, and that is free text."""
        needed = self.schema.get("required") or list(self.fields)
        if len(needed) != 1:
            return None
        field = self.fields[needed[0]]
        return needed[0] if field.get("type") == "string" and not field.keys() & {"enum", "const"} else None

    @property
    def instruction(self) -> str:
        """What the model must be told of the format, if anything."""
        if self.text_field or self.is_tool_call:
            return ""
        shown = {key: self.schema[key] for key in ("required", "$defs") if key in self.schema}
        schema = json.dumps({"properties": self.fields} | shown, ensure_ascii=False)
        return f"Answer with your action, as a JSON object of this schema: {schema}"

    def parse(self, completion: str) -> Json | None:
        """Returns the action, or None if the completion has none."""
        return {self.text_field: completion} if self.text_field else _last_json_object(completion)

    def complaint(self, action: Json, error: Json) -> str | None:
        """Returns what the server found wrong with the action, or None if its error is about something else."""
        problems = error.get("errors") or []
        names = self.fields.keys() | action.keys()
        if error.get("code") != "VALIDATION_ERROR" or not problems:
            return None
        if not all(problem["loc"] and problem["loc"][0] in names for problem in problems):
            return None
        return "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems)


def observation_text(observation: Json, *, is_first: bool = False) -> str:
    """Returns an observation's one text as it is, and any other as JSON."""
    fields = {name: value for name, value in observation.items() if name != _METADATA and value is not None}
    if not fields and is_first:  # A server with tools has no other place for the task.
        fields = observation.get(_METADATA) or {}
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return text
    return json.dumps(fields, ensure_ascii=False) if fields else ""


def tool_schema(tool: Json) -> Json:
    """Returns one of the server's tools as the chat API takes it."""
    function = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def tool_result_text(observation: Json) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message'] if isinstance(error, dict) else error}"
    result: Any = observation.get("result", observation_text(observation))
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", "") for part in result["content"])
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def _last_json_object(text: str) -> Json | None:
    """Returns the last object in the text that lies within no other."""
    last_object = None
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            last_object, end = _DECODER.raw_decode(text, start)
        start = text.find("{", end)
    return last_object
