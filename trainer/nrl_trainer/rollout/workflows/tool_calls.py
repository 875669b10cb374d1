"""Reads the tool calls of a completion, with transformers' response parser."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import regex

from nrl_trainer.models import thinking
from nrl_trainer.rollout.workflows.call_forms import HERMES, PLAIN_JSON_FORMS, CallForm, CallSpan

ToolSchemas = list[dict[str, Any]]
# Prompts ask for these two tags as plain text, and may ask for calls within them.
THINKING_MARKS = [marks for marks in thinking.USUAL_MARKS if marks.opening not in ("<thinking>", "<reasoning>")]
_NINE_CHARACTER_ID = regex.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why it cannot be parsed, if it cannot.
    id: str = ""

    def as_dict(self) -> dict[str, Any]:
        """Returns the call as chat templates take it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class CallParser:
    """Reads calls in one model's form. By default that is Hermes'."""

    form: CallForm = HERMES
    example: str = '{"name": <the name of the tool>, "arguments": <an object>}'  # It is shown after a malformed call.

    def parse(
        self, text: str, tools: ToolSchemas, *, starts_in_thinking: bool = False, truncated: bool = False
    ) -> tuple[str, list[ToolCall]]:
        """Returns the text without its valid calls, and all calls. One within the model's thinking does not count."""
        start = self._answer_start(text, tools, starts_in_thinking)
        if start is None:
            return text, []
        answer = text[start:]
        content = text[:start]
        calls: list[ToolCall] = []
        position = 0
        for span, span_calls in self._read_spans(answer, tools, truncated):
            calls += span_calls
            if not any(call.error for call in span_calls):
                content += answer[position : span.start]
                position = span.end
        if not calls:
            return text, []
        return (content + answer[position:]).strip(), calls

    def with_ids(self, calls: list[ToolCall], turn: int) -> tuple[ToolCall, ...]:
        """Returns the calls of a turn, each with an id that the chat template takes."""
        id_format = "{:05}{:04}" if self.form.has_nine_character_ids else "call_{}_{}"
        return tuple(replace(call, id=call.id or id_format.format(turn, index)) for index, call in enumerate(calls))

    def _answer_start(self, text: str, tools: ToolSchemas, starts_in_thinking: bool) -> int | None:
        """Returns where the last thinking has ended, or None if it has not. A mark in a call's argument is none."""
        for span, calls in self._read_spans(text, tools, truncated=False):
            if not any(call.error for call in calls):
                text = text[: span.start] + "_" * (span.end - span.start) + text[span.end :]
        if starts_in_thinking and not any(marks.closing in text for marks in thinking.USUAL_MARKS):
            return None
        ends = [text.rindex(marks.closing) + len(marks.closing) for marks in THINKING_MARKS if marks.closing in text]
        start = max(ends, default=0)
        is_reopened = text[start:].lstrip().startswith(tuple(marks.opening for marks in THINKING_MARKS))
        return None if is_reopened else start

    def _read_spans(self, text: str, tools: ToolSchemas, truncated: bool) -> list[tuple[CallSpan, list[ToolCall]]]:
        for form in PLAIN_JSON_FORMS if self.form in PLAIN_JSON_FORMS else (self.form,):
            if spans := list(form.spans(text)):
                return [(span, self._read(form, span, tools, truncated)) for span in spans]
        return []

    def _read(self, form: CallForm, span: CallSpan, tools: ToolSchemas, truncated: bool) -> list[ToolCall]:
        """Returns the calls of a span, or one with an error."""
        if truncated and not span.is_closed and not form.is_json:  # More arguments might have followed.
            return [_malformed(form, span, f"the call is not finished; write {self.example}")]
        wrong_form = [_malformed(form, span, f"the call must be {self.example}")]
        try:
            parsed = _parse_response(form, span.text, tools)
        except (ValueError, KeyError, TypeError, RecursionError):
            return wrong_form
        try:
            parsed = _decoded(parsed)
            entries = parsed if form.is_list and isinstance(parsed, list) else [parsed]
            calls = [_as_call(entry, form) for entry in entries]
        except (ValueError, RecursionError) as error:
            return [_malformed(form, span, f"the call is not valid JSON ({error}); write {self.example}")]
        valid_calls = [call for call in calls if call]
        return valid_calls if calls and all(calls) else wrong_form


def split_thinking(text: str, all_marks: Sequence[thinking.ThinkingMarks]) -> tuple[str, str]:
    """Returns a text's thinking, without its marks, and the answer. The opening mark may have been the template's."""
    ends = [text.rindex(marks.closing) + len(marks.closing) for marks in all_marks if marks.closing in text]
    start = max(ends, default=0)
    if text[start:].lstrip().startswith(tuple(marks.opening for marks in all_marks)):
        start = len(text)
    if not start:
        return "", text
    thought = text[:start]
    for marks in all_marks:
        thought = thought.replace(marks.opening, "").replace(marks.closing, "\n\n")
    return thought.strip(), text[start:].lstrip("\n")


def _parse_response(form: CallForm, text: str, tools: ToolSchemas) -> Any:
    from transformers.utils.chat_parsing import parse_response

    at_start = {"open_pattern": rf"\A(?:{form.field['open_pattern']})", "repeats": True, "optional": False}
    response_template = {"start_anchor_pattern": r"\A", "fields": {"calls": form.field | at_start}}
    # With schemas the parser casts texts, which would hide a model's mistake in JSON.
    schemas = None if form.is_json else list(map(_with_references_resolved, tools))
    return parse_response(text, response_template, prefix="", tools=schemas)["calls"][0]


def _with_references_resolved(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the tool with each parameter's type in place. pydantic writes a `$ref`, which the parser ignores."""
    function = tool.get("function", tool)
    parameters = function.get("parameters")
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties"), dict):
        return tool
    definitions = {
        f"#/{key}/{name}": parameters[key][name] for key in ("$defs", "definitions") for name in parameters.get(key, ())
    }

    def resolved(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        unions = {key: list(map(resolved, schema[key])) for key in ("anyOf", "oneOf") if key in schema}
        return definitions.get(schema.get("$ref", ""), schema | unions)

    properties = {name: resolved(schema) for name, schema in parameters["properties"].items()}
    return {"name": function.get("name"), "parameters": {"properties": properties}}


def _as_call(entry: Any, form: CallForm) -> ToolCall | None:
    """Returns what the parser has read as a call, or None if it is none. Raises ValueError for bad JSON."""
    is_wrapped = isinstance(entry, dict) and "function" in entry and form not in PLAIN_JSON_FORMS
    function = entry["function"] if is_wrapped else entry
    if not isinstance(function, dict):
        return None
    arguments = _decoded(function.get("arguments", function.get("parameters", {})))
    json.dumps([entry, arguments], ensure_ascii=False).encode()  # Half of a surrogate pair cannot be tokenized.
    if not isinstance(arguments, dict) or not isinstance(function.get("name"), str):
        return None
    written_id = str(entry.get("id"))
    keeps_id = form.has_nine_character_ids and _NINE_CHARACTER_ID.fullmatch(written_id)
    return ToolCall(function["name"], arguments, id=written_id if keeps_id else "")


def _decoded(value: Any) -> Any:
    """Returns a text as JSON. Unlike the parser, it allows line breaks within strings, which models often write."""
    return json.loads(value, strict=False) if isinstance(value, str) else value


def _malformed(form: CallForm, span: CallSpan, error: str) -> ToolCall:
    """Returns a call with an error, and with its name if that can be read: some templates put it before the result."""
    header = regex.match(form.field["open_pattern"], span.text, regex.DOTALL)
    name = header.groupdict().get("name") if header else None
    return ToolCall(name or "", error=error)
