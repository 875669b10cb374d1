"""The forms in which models write tool calls, each described for transformers' response parser.

That parser needs a response template, which few checkpoints ship. It also stops at the first malformed call, and takes
one with a wrong beginning for plain text. So a form also says where a call begins and ends, and each is parsed alone.
"""

# ruff: noqa: RUF001 - DeepSeek's marks have full-width bars

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import regex

OPENING_TAG = "<tool_call>"
CLOSING_TAG = "</tool_call>"


@dataclass(frozen=True)
class CallSpan:
    """Where a text has a call, which may be malformed."""

    start: int
    end: int
    text: str  # Without what closes it.
    is_closed: bool


@dataclass(frozen=True, eq=False)
class CallForm:
    """One way to write a tool call."""

    name: str
    opening: str  # The pattern with which a call begins, also a malformed one.
    closing: str  # The pattern with which it ends. A stop string may have taken that, so the text's end will do.
    field: dict[str, Any]  # The field of a response template that reads a call, without its closing.
    marks: tuple[str, ...] = ()  # Those that may be special tokens, which decoding must then keep.
    is_list: bool = False  # Whether one span holds all calls.
    has_nine_character_ids: bool = False  # Mistral's templates refuse others, and its models may write their own.

    @property
    def is_json(self) -> bool:
        """Whether the arguments are one JSON object, which shows their types and where they end."""
        return self.field.get("content") == "json"

    def spans(self, text: str) -> Iterator[CallSpan]:
        position = 0
        while opening := regex.search(self.opening, text, regex.DOTALL, pos=position):
            closing = regex.search(self.closing, text, regex.DOTALL, pos=opening.end())
            body_end, end = closing.span() if closing else (len(text), len(text))
            if end == position:  # A checkpoint's patterns may match no text.
                return
            yield CallSpan(opening.start(), end, text[opening.start() : body_end], is_closed=bool(closing))
            position = end

    def end_of_call(self, text: str) -> int:
        """Returns where the call ends in which the text begins."""
        closing = regex.search(self.closing, text, regex.DOTALL)
        return closing.end() if closing else len(text)


def form_of_checkpoint(response_template: Any, marks: tuple[str, ...]) -> CallForm | None:
    """Returns the form that a tokenizer's own response template describes, if it has a valid one with tool calls."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        calls = load_response_template(response_template).fields.get("tool_calls")
    except ValueError:
        return None
    if not calls or not calls.open_re:
        return None
    opening = calls.open_re.pattern
    closing = calls.close_re.pattern if calls.close_re else r"\Z"
    keys = ("content", "content_args", "transform", "transform_each")
    field = {"open_pattern": opening} | {key: getattr(calls, key) for key in keys}
    return CallForm("its response template", opening, closing, field, marks, is_list=calls.transform_each)


_NAME = r"(?P<name>[\w.-]++)"
_AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _json_call(header: str) -> dict[str, Any]:
    """Returns the field for JSON that holds the name too. What is not strict JSON comes back as text."""
    return {"open_pattern": header, "content": "json", "content_args": {"allow_non_json": True, "strip": False}}


def _json_arguments(header: str) -> dict[str, Any]:
    """Returns the field for a header with the name, and then the arguments as JSON."""
    return _json_call(header) | {"transform": _AS_CALL}


def _tagged_arguments(header: str, argument: str) -> dict[str, Any]:
    """Returns the field for a header with the name, and then each argument in tags."""
    # The parser would skip stray text, and so lose an argument whose tags are broken. It raises on a match with no key.
    content_args = {"tag_pattern": rf"{argument}|\S"}
    return {"open_pattern": header, "content": "xml-inline", "content_args": content_args, "transform": _AS_CALL}


HERMES = CallForm("Hermes", OPENING_TAG, CLOSING_TAG, _json_call(OPENING_TAG))
LLAMA = CallForm(
    "Llama",
    opening=r'\A\s*(?=\{)(?=.*"name"\s*:)(?=.*"(?:parameters|arguments)"\s*:)',
    closing=r"\Z",
    field=_json_call(r"(?=\s*\{)"),
)
QWEN_XML = CallForm(
    "Qwen3-Coder",
    opening="<tool_call>|<function=",  # Qwen3-Coder often leaves out the first tag.
    closing=r"</function>(?:\s*</tool_call>|(?=\s*(?:<function=|\Z)))|</tool_call>",
    field=_tagged_arguments(
        rf"(?:<tool_call>\s*)?<function={_NAME}>",
        # One line break on each side is the form's. Other white space is the value's, such as the indentation of code.
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>",
    ),
)
GLM = CallForm(
    "GLM",
    OPENING_TAG,
    CLOSING_TAG,
    field=_tagged_arguments(
        rf"<tool_call>\s*{_NAME}",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>",
    ),
    marks=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)

_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"
DEEPSEEK_V3 = CallForm(
    "DeepSeek-V3",
    opening=f"{_CALLS_BEGIN}|{_CALL_BEGIN}",
    closing=rf"(?:```\s*)?{_CALL_END}(?:\s*{_CALLS_END})?|```\s*\Z",
    field=_json_arguments(rf"(?:{_CALLS_BEGIN}\s*)?{_CALL_BEGIN}function{_SEPARATOR}{_NAME}\s*```json"),
    marks=(_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR),
)
DEEPSEEK_V3_1 = CallForm(
    "DeepSeek-V3.1",
    opening=DEEPSEEK_V3.opening,
    closing=rf"{_CALL_END}(?:\s*{_CALLS_END})?",
    field=_json_arguments(rf"(?:{_CALLS_BEGIN}\s*)?{_CALL_BEGIN}{_NAME}{_SEPARATOR}"),
    marks=DEEPSEEK_V3.marks,
)
_DSML = "｜DSML｜ ?"  # V4.1 puts a space after the mark.
DEEPSEEK_DSML = CallForm(
    "DeepSeek-V4",
    opening=rf"<{_DSML}(?:\w*calls>|invoke)",
    closing=rf"</{_DSML}invoke>(?:\s*</{_DSML}\w*calls>)?",
    field=_tagged_arguments(
        rf'(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke name="{_NAME}">',
        rf'<{_DSML}parameter name="(?P<key>[^"]+)" string="\w+">(?P<value>(?:(?!<{_DSML}).)*?)</{_DSML}parameter>',
    ),
    marks=("｜DSML｜",),
)

MISTRAL = CallForm(
    "Mistral",
    opening=r"\[TOOL_CALLS\]",
    closing=r"(?=\[TOOL_CALLS\])",
    field=_json_call(rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]")
    | {"transform": _AS_CALL | {"id": "{id}"}},
    marks=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    has_nine_character_ids=True,
)
MISTRAL_LIST = CallForm(
    "Mistral 7B",
    MISTRAL.opening,
    MISTRAL.closing,
    field=_json_call(MISTRAL.opening),
    marks=("[TOOL_CALLS]",),
    is_list=True,
    has_nine_character_ids=True,
)
NEMOTRON_LIST = CallForm("Nemotron Nano 2", "<TOOLCALL>", "</TOOLCALL>", _json_call("<TOOLCALL>"), is_list=True)
HARMONY = CallForm(
    "GPT-OSS",
    # The template names the recipient before the channel, and the model mostly after it.
    opening=r"to=(?=[\w.-]* ?<\|(?:channel|constrain|message)\|>)|<\|channel\|>\w* ?to=",
    closing=r"<\|end\|>",
    field=_json_arguments(
        rf"(?:<\|channel\|>\w+ )?to=(?:functions\.)?{_NAME}(?:[\w ]|<\|channel\|>|<\|constrain\|>)*<\|message\|>"
    ),
    marks=("<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
)
_GEMMA_QUOTE = '<|"|>'
GEMMA = CallForm(
    "Gemma 4",
    opening=r"<\|tool_call>",
    closing=r"<tool_call\|>",
    field=_json_arguments(rf"<\|tool_call>call:{_NAME}")
    | {"content_args": {"unquoted_keys": True, "string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]}},
    marks=("<|tool_call>", "<tool_call|>", _GEMMA_QUOTE),
)

# Models that know one of these two often write the other, so both are read.
PLAIN_JSON_FORMS = (HERMES, LLAMA)
FORMS = (
    *PLAIN_JSON_FORMS,
    QWEN_XML,
    GLM,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    DEEPSEEK_DSML,
    MISTRAL,
    MISTRAL_LIST,
    NEMOTRON_LIST,
    HARMONY,
    GEMMA,
)
