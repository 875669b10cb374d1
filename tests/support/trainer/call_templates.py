"""Small chat templates, one for each form of tool calls. Their marks are special tokens, which is the harder case."""

# ruff: noqa: RUF001 - DeepSeek's marks have full-width bars

import re
from dataclasses import dataclass

from tests.support.trainer.rows import byte_tokenizer

_MARK = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]+\]|</?(?:tool_call|arg_key|arg_value|think)>'
)
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_NAME = "{{ c.function.name }}"
_VALUE = "{{ value if value is string else value | tojson }}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"


def tokenizer_with_marks(template):
    """Returns a byte tokenizer in which each mark of the template is a special token."""
    return byte_tokenizer(template, tuple(sorted(set(_MARK.findall(template)))))


@dataclass(frozen=True)
class CallTemplate:
    """A template, with what a model writes to call `add(a=1, b=2)` and to answer."""

    template: str
    call: str
    after_call: str  # The stop token.
    after_answer: str
    before_answer: str = ""
    closing: str | None = None  # The first mark after the arguments.

    @property
    def tokenizer(self):
        return tokenizer_with_marks(self.template)

    def answer(self, text):
        return self.before_answer + text + self.after_answer


def _each_call(body):
    return "{% for c in m.tool_calls or [] %}" + body + "{% endfor %}"


def _each_argument(body):
    return "{% for key, value in c.function.arguments.items() %}" + body + "{% endfor %}"


def _by_role(user, assistant, tool, header="", start=_TOOLS):
    branches = f"{{% if m.role == 'assistant' %}}{assistant}{{% elif m.role == 'tool' %}}{tool}{{% else %}}{user}"
    turns = f"{{% for m in messages %}}{branches}{{% endif %}}{{% endfor %}}"
    # Jinja would drop a line break that follows a block.
    return f"{start}{turns}{{% if add_generation_prompt %}}{header}{{% endif %}}".replace("\n", "{{ '\\n' }}")


def turns_with(calls, opening=""):
    """Returns a template whose turns all look alike, and in which `calls` writes a message's calls."""
    turn = "<|open|>{{ m.role }}: {{ m.content }}"
    return _by_role(f"{turn}<|close|>", f"{turn}{calls}<|close|>", f"{turn}<|close|>", f"<|open|>assistant: {opening}")


def _closed(calls, call, closing=None):
    return CallTemplate(turns_with(calls), call, "<|close|>", "<|close|>", closing=closing)


def _glm(gap):
    argument = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{_VALUE}</arg_value>{gap}"
    calls = _each_call(f"<tool_call>{_NAME}{gap}{_each_argument(argument)}</tool_call>")
    template = _by_role(
        "<|user|>{{ m.content }}", "<|bot|>{{ m.content }}" + calls, "<|result|>{{ m.content }}", "<|bot|>"
    )
    arguments = [f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in ("a1", "b2")]
    call = f"<tool_call>add{gap}{''.join(arguments)}</tool_call>"
    return CallTemplate(template, call, "<|result|>", "<|user|>", closing="</tool_call>")


def _deepseek(body, written):
    """It lists no tools, and takes the arguments only as text."""
    each_call = _each_call(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>")
    calls = f"{{% if m.tool_calls %}}<｜tool▁calls▁begin｜>{each_call}<｜tool▁calls▁end｜>{{% endif %}}"
    user = "<|user|>{{ m.content }}<|bot|>"
    template = _by_role(user, "{{ m.content }}" + calls + "</s>", "<|result|>{{ m.content }}<|bot|>", start="")
    call = f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{written}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    return CallTemplate(template, call, "</s>", "</s>", closing="<｜tool▁call▁end｜>")


def _mistral(calls, call, result="{{ m.content }}"):
    not_empty = "{% if not m.content and not m.tool_calls %}{{ raise_exception('an empty turn') }}{% endif %}"
    assistant = not_empty + "{{ m.content }}" + calls + "</s>"
    template = _by_role("[INST]{{ m.content }}[/INST]", assistant, f"[TOOL_RESULTS]{result}[/TOOL_RESULTS]")
    return CallTemplate(template, call, "</s>", "</s>")


_XML_PARAMETERS = _each_argument(f"<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n")
QWEN_XML_CALLS = _each_call(f"<tool_call>\n<function={_NAME}>\n{_XML_PARAMETERS}</function>\n</tool_call>")
_DSML_PARAMETERS = _each_argument(
    f'<｜DSML｜parameter name="{{{{ key }}}}" string="{{{{ value is string | tojson }}}}">{_VALUE}</｜DSML｜parameter>'
)
_HARMONY = _by_role(
    user="<|start|>user<|message|>{{ m.content }}<|end|>",
    assistant=(
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{% set last.name = c.function.name %}"
        f"<|start|>assistant to=functions.{_NAME}<|channel|>commentary <|constrain|>json<|message|>{_ARGUMENTS}<|call|>"
        "{% else %}{% set last.name = none %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}"
    ),
    tool=(
        "{% if not last.name %}{{ raise_exception('a result without a call') }}{% endif %}"
        "<|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>"
    ),
    header="<|start|>assistant",
    start="{% set last = namespace(name=none) %}" + _TOOLS,
)
# A result is part of the model's turn, and shows only after a call.
_GEMMA = _by_role(
    user="<|turn>user {{ m.content }}<turn|><|turn>model ",
    assistant=(
        "{% set last.calls = m.tool_calls %}"
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
        + _each_call(f"<|tool_call>call:{_NAME}{{{{ spelled(c.function.arguments) }}}}<tool_call|>")
        + "{% if not m.tool_calls %}{{ m.content }}<turn|>{% elif loop.last %}<|tool_response>{% endif %}"
    ),
    tool="{% if last.calls %}<|tool_response>{{ m.name }}:{{ m.content }}<tool_response|>{% endif %}",
    header="{% if thinks %}<|channel>thought\n{% endif %}",
    start=(
        '{% macro spelled(value) %}{% if value is string %}<|"|>{{ value }}<|"|>'
        "{% elif value is mapping %}{{ '{' }}{% for key in value %}{{ key }}:{{ spelled(value[key]) }}"
        "{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
        "{% elif value is sequence %}[{% for item in value %}{{ spelled(item) }}{{ '' if loop.last else ',' }}"
        "{% endfor %}]{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
        "{% set last = namespace(calls=none) %}" + _TOOLS
    ),
)
_AB = '{"a": 1, "b": 2}'

CALL_TEMPLATES = {
    "hermes": _closed(
        _each_call("<tool_call>{{ c.function | tojson }}</tool_call>"),
        f'<tool_call>{{"name": "add", "arguments": {_AB}}}</tool_call>',
        "</tool_call>",
    ),
    "llama": _closed(
        _each_call("{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}"),
        f'{{"name": "add", "parameters": {_AB}}}',
    ),
    "qwen xml": _closed(
        QWEN_XML_CALLS,
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>\n"
        "</tool_call>",
        "</function>",
    ),
    "glm 4.5": _glm("\n"),
    "glm 4.7": _glm(""),
    "deepseek v3": _deepseek(
        f"function<｜tool▁sep｜>{_NAME}\n```json\n{{{{ '' + c.function.arguments }}}}\n```",
        f"function<｜tool▁sep｜>add\n```json\n{_AB}\n```",
    ),
    "deepseek v3.1": _deepseek(f"{_NAME}<｜tool▁sep｜>{{{{ '' + c.function.arguments }}}}", f"add<｜tool▁sep｜>{_AB}"),
    "deepseek dsml": _closed(
        "{% if m.tool_calls %}<｜DSML｜tool_calls>"
        + _each_call(f'<｜DSML｜invoke name="{_NAME}">{_DSML_PARAMETERS}</｜DSML｜invoke>')
        + "</｜DSML｜tool_calls>{% endif %}",
        '<｜DSML｜tool_calls><｜DSML｜invoke name="add">'
        '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>'
        '<｜DSML｜parameter name="b" string="false">2</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜tool_calls>',
        "</｜DSML｜invoke>",
    ),
    "mistral": _mistral(_each_call(f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}"), f"[TOOL_CALLS]add[ARGS]{_AB}"),
    "mistral with ids": _mistral(
        _each_call(f"{_NINE}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}"),
        f"[TOOL_CALLS]add[CALL_ID]abcDEF123[ARGS]{_AB}",
        "{{ m.tool_call_id }}:{{ m.content }}",
    ),
    "mistral list": _mistral(
        "{% if m.tool_calls %}[TOOL_CALLS]["
        + _each_call(_NINE + "{{ dict(c.function, id=c.id) | tojson }}{{ '' if loop.last else ', ' }}")
        + "]{% endif %}",
        f'[TOOL_CALLS][{{"name": "add", "arguments": {_AB}, "id": "abcDEF123"}}]',
        "{{ m.tool_call_id }}:{{ m.content }}",
    ),
    "nemotron list": _closed(
        "{% if m.tool_calls %}<TOOLCALL>["
        + _each_call("{{ c.function | tojson }}{{ '' if loop.last else ', ' }}")
        + "]</TOOLCALL>{% endif %}",
        f'<TOOLCALL>[{{"name": "add", "arguments": {_AB}}}]</TOOLCALL>',
        "</TOOLCALL>",
    ),
    "harmony": CallTemplate(
        _HARMONY,
        f" to=functions.add<|channel|>commentary <|constrain|>json<|message|>{_AB}",
        "<|call|>",
        "<|return|>",
        before_answer="<|channel|>final<|message|>",
    ),
    "gemma": CallTemplate(
        _GEMMA, "<|tool_call>call:add{a:1,b:2}<tool_call|>", "<|tool_response>", "<turn|>", closing="<tool_call|>"
    ),
}
