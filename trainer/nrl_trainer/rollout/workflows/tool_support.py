"""What a chat template does with tools, and how nrl makes up for what it lacks.

The template renders a call with arguments of every type. The model's form is the one that reads that back exactly.
"""

import json
import logging
import re
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.probes import MARK, try_render
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.call_forms import (
    CLOSING_TAG,
    FORMS,
    HERMES,
    OPENING_TAG,
    PLAIN_JSON_FORMS,
    CallForm,
    form_of_checkpoint,
)
from nrl_trainer.rollout.workflows.tool_calls import CallParser, ToolCall, ToolSchemas

log = logging.getLogger(__name__)
_PROBE_ARGUMENTS = {  # With the type of each.
    "text": ("string", 'one "two"\nthree'),
    "digits": ("string", "12"),
    "count": ("integer", 3),
    "share": ("number", 0.5),
    "flag": ("boolean", True),
    "words": ("array", ["a", "b"]),
    "options": ("object", {"key": "value"}),
}
_PROPERTIES = {name: {"type": json_type, "description": "x"} for name, (json_type, _) in _PROBE_ARGUMENTS.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": "NAME", "description": f"{MARK}tool", "parameters": _PARAMETERS}}]
_CALL = ToolCall("NAME", {name: value for name, (_, value) in _PROBE_ARGUMENTS.items()}, id="call00000")
_EXAMPLE_CALL = ToolCall(_CALL.name, {"ARGUMENT": "VALUE"}, id=_CALL.id)
_USER_MESSAGE = {"role": "user", "content": f"{MARK}user"}
_RESULT_MESSAGE = {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": f"{MARK}result"}


@dataclass(frozen=True)
class ToolSupport:
    """How tools work with one chat template. By default the template has no part in it."""

    parser: CallParser = field(default_factory=CallParser)
    template_lists_tools: bool = False
    template_writes_calls: bool = False  # And their results.

    @property
    def results_need_calls(self) -> bool:
        """Whether the template may refuse, drop or misplace a result unless the message before it has its call."""
        return self.parser.form not in PLAIN_JSON_FORMS

    def adapt(self, messages: Messages, tools: ToolSchemas) -> tuple[Messages, ToolSchemas]:
        """Returns the messages and the tools to give to the template."""
        if self.results_need_calls:
            messages = with_a_call_for_each_result(messages)
        if not self.template_writes_calls:
            messages = _with_calls_and_results_as_text(messages)
        if self.template_lists_tools or not tools:
            return messages, tools
        example = self.parser.example
        if self.parser.form is HERMES:
            example = f"{OPENING_TAG}{example}{CLOSING_TAG}"
        return _with_tools_described(messages, tools, example), []


def find_tool_support(chat: ChatRenderer, model_name: str) -> ToolSupport:
    """Probes the chat template, and warns of what it lacks."""
    try:
        return _probe(chat, model_name)
    except _TemplateProblem as template_problem:
        problem = str(template_problem)
    except UserError:
        problem = "refuses tools"
    log.warning(
        "The chat template of %s %s, so tools are described in the first user message and called with %s",
        model_name,
        problem,
        OPENING_TAG,
    )
    return ToolSupport()


def with_a_call_for_each_result(messages: Messages) -> Messages:
    """Returns the messages with an empty call for each result that has none, as that of a malformed call has not."""
    completed = list(messages)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        calls = list(message.get("tool_calls") or ())
        results = list(takewhile(lambda later: later["role"] == "tool", messages[index + 1 :]))
        known_ids = {call.get("id") for call in calls}
        for position, result in enumerate(results):
            if len(calls) < len(results) and result.get("tool_call_id", "") not in known_ids:
                empty_call = ToolCall(result.get("name") or "unknown", id=result.get("tool_call_id", ""))
                calls.insert(position, empty_call.as_dict())
        if calls:
            completed[index] = message | {"tool_calls": calls}
    return completed


class _TemplateProblem(Exception):
    """What a template does wrong with tools, as the end of a sentence about it."""


def _probe(chat: ChatRenderer, model_name: str) -> ToolSupport:
    lists_tools = f"{MARK}tool" in chat.render([_USER_MESSAGE], generate=True, tools=_TOOLS)
    completion, is_closed = _completion_with(chat, _CALL)
    parser = _parser_of(chat, completion)
    # DeepSeek-V3's template leaves the list of tools to the prompt. Those of R1's distilled models only look like it,
    # and never end a turn of one call.
    knows_calls = parser and parser.form not in PLAIN_JSON_FORMS and is_closed
    if not lists_tools and not knows_calls:
        raise _TemplateProblem("ignores tools")
    if not parser:
        raise _TemplateProblem("writes calls in a form that nrl cannot read" if completion else "writes no calls")

    support = ToolSupport(parser, lists_tools, template_writes_calls=True)
    turn = _call_message(_CALL) if support.results_need_calls else {"role": "assistant", "content": "b"}
    with_result = chat.render([_USER_MESSAGE, turn, _RESULT_MESSAGE], generate=True, tools=_TOOLS)
    if _RESULT_MESSAGE["content"] not in with_result:
        raise _TemplateProblem("drops the results of tools")
    if not lists_tools:
        log.warning("The chat template of %s lists no tools, so the first user message describes them", model_name)
    if parser.form not in PLAIN_JSON_FORMS:
        log.info("Tool calls of %s are read in the form of %s", model_name, parser.form.name)
    return support


def _parser_of(chat: ChatRenderer, completion: str) -> CallParser | None:
    """Returns the parser that reads the probe's call from the completion, if there is one."""
    added_tokens = chat.tokenizer.added_tokens_decoder.values()
    special_tokens = tuple(token.content for token in added_tokens if token.special and token.content in completion)
    checkpoint_form = form_of_checkpoint(getattr(chat.tokenizer, "response_template", None), special_tokens)
    for form in (*FORMS, checkpoint_form) if checkpoint_form else FORMS:
        _, calls = CallParser(form).parse(_as_decoded(completion, form, special_tokens), _TOOLS)
        if list(map(_as_json, calls)) != [_as_json(_CALL)]:
            continue
        example_completion, _ = _completion_with(chat, _EXAMPLE_CALL)
        example = _as_decoded(example_completion, form, special_tokens)
        if span := next(form.spans(example), None):  # A parser also reads the other plain JSON form.
            return CallParser() if form is HERMES else CallParser(form, example[span.start : span.end].strip())
    return None


def _completion_with(chat: ChatRenderer, call: ToolCall) -> tuple[str, bool]:
    """Returns what a model would write for a call, and whether a stop token ends it. It is empty if nothing shows."""
    prompt = chat.render([_USER_MESSAGE], generate=True, tools=_TOOLS)
    rendered = try_render(chat.render, [_USER_MESSAGE, _call_message(call)], tools=_TOOLS)
    # A generation prompt may open thinking that a finished turn lacks.
    text = rendered[len(prompt) :] if rendered.startswith(prompt) else rendered.rpartition(_USER_MESSAGE["content"])[2]
    if call.name not in text:
        return "", False
    stop_token = chat.stop_tokens.pattern.search(text, text.index(call.name))
    return (text[: stop_token.start()], True) if stop_token else (text, False)


def _as_decoded(completion: str, form: CallForm, special_tokens: tuple[str, ...]) -> str:
    """Returns the completion without the special tokens that decoding would drop for this form."""
    dropped = [token for token in special_tokens if token not in (*form.marks, OPENING_TAG, CLOSING_TAG)]
    return re.sub("|".join(map(re.escape, dropped)), "", completion)


def _as_json(call: ToolCall) -> str:
    """Returns what counts of a call. In Python, 1 would equal True."""
    return json.dumps([call.name, call.arguments], sort_keys=True)


def _call_message(call: ToolCall) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [call.as_dict()]}


def _with_calls_and_results_as_text(messages: Messages) -> Messages:
    """Returns the conversation in Hermes' format, with only the user's and the assistant's role."""
    plain_messages: Messages = []
    for are_results, consecutive in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in consecutive]
            plain_messages.append({"role": "user", "content": "\n".join(results)})
        else:
            plain_messages += map(_with_calls_as_text, consecutive)
    return plain_messages


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    parts = [message["content"]] if message.get("content") else []
    for call in message["tool_calls"]:
        parts.append(f"{OPENING_TAG}{json.dumps(call['function'], ensure_ascii=False)}{CLOSING_TAG}")
    return {"role": message["role"], "content": "\n".join(parts)}


def _with_tools_described(messages: Messages, tools: ToolSchemas, example: str) -> Messages:
    schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    guide = f"You have these tools:\n{schemas}\nTo call one, write {example}\n\n"
    for index, message in enumerate(messages):
        if message["role"] == "user":
            return [*messages[:index], message | {"content": guide + message["content"]}, *messages[index + 1 :]]
    raise UserError("the model's chat template takes no tools, and no user message is there to describe them")
