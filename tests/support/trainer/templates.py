"""Small chat templates, one of each kind that ends a turn, keeps reasoning or takes tool calls in its own way."""

from dataclasses import dataclass

from tests.support.trainer.rows import byte_tokenizer

_TOOLS = "{% if tools %}<|open|>tools {{ tools | tojson }}<|close|>{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_CALLS_AS_TEXT = (
    "{% for call in m.tool_calls or [] %}"
    """<call>{{ '{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments + '}' }}</call>"""
    "{% endfor %}"
)
_ANSWER = "{{ m.content.rpartition('</think>')[2] if m.role == 'assistant' else m.content }}"
_LAST_THOUGHT = "{% if loop.last and m.thinking %}<hm>{{ m.thinking }}</hm>{% endif %}"
_ROLE_MARKS = "{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|bot|>', 'tool': '<|result|>'}[m.role] }}"
SPECIAL = ("<|open|>", "<|close|>", "<|system|>", "<|user|>", "<|bot|>", "<|result|>", "<|last|>")


@dataclass(frozen=True)
class TemplateKind:
    """A template, with the stop tokens that nrl must find in it."""

    turn: str  # The Jinja of one message, `m`.
    header: str  # The generation prompt.
    stop_tokens: tuple[str, ...]  # Besides the tokenizer's own, </s>.

    @property
    def template(self):
        turns = f"{{% for m in messages %}}{self.turn}{{% endfor %}}"
        return f"{_TOOLS}{turns}{{% if add_generation_prompt %}}{self.header}{{% endif %}}"

    @property
    def tokenizer(self):
        return byte_tokenizer(self.template, SPECIAL)


def _closed_by_token(body, header="<|open|>assistant: "):
    return TemplateKind(f"<|open|>{{{{ m.role }}}}: {body}<|close|>", header, ("<|close|>",))


TEMPLATE_KINDS = {
    "a token that the files do not name ends a turn": _closed_by_token("{{ m.content }}" + _CALLS),
    "arguments must be text": _closed_by_token("{{ m.content }}" + _CALLS_AS_TEXT),
    "reasoning is cut from every turn": _closed_by_token(_ANSWER + _CALLS, "<|open|>assistant: <think>"),
    "only the last turn keeps its reasoning": _closed_by_token(_LAST_THOUGHT + _ANSWER + _CALLS),
    "the next role's mark ends a turn": TemplateKind(
        _ROLE_MARKS + "{{ m.content }}" + _CALLS, "<|bot|>", ("<|user|>", "<|result|>")
    ),
    "text ends a turn": TemplateKind("{{ m.role }}: {{ m.content }}" + _CALLS + "{{ '\\n\\n' }}", "assistant: ", ()),
    "the last turn has an end of its own": TemplateKind(
        "<|open|>{{ m.role }}: {{ m.content }}"
        + _CALLS
        + "{{ '<|last|>' if loop.last and m.role == 'assistant' else '<|close|>' }}",
        "<|open|>assistant: ",
        ("<|close|>", "<|last|>"),
    ),
}
