"""A conversation's tokens: all of them at its start, and later only those that the template puts between turns."""

import copy
import json
import logging
import re
from functools import cache
from itertools import groupby
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.prerendered import PrerenderedPrompts
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.conversations.template_arguments import arguments_of
from nrl_trainer.experience import Messages
from nrl_trainer.models import thinking
from nrl_trainer.rollout.workflows import tool_calls
from nrl_trainer.rollout.workflows.tool_calls import CLOSING, OPENING, Call

log = logging.getLogger(__name__)
Tools = list[dict[str, Any]]  # Their JSON schemas.
_MARK = "nrl7f3a9c1e"  # Stands for a reply, to find where that ends.
_CUT = "nrl5d2b8e4a"  # Where a text is tokenized in two pieces.


class Template:
    def __init__(self, chat: ChatRenderer, reply_prefix: str | None, model: str) -> None:
        self.prefix = reply_prefix or ""
        self._chat = chat
        self._model = model
        added = chat.tokenizer.added_tokens_decoder.items()
        self._special = {
            token_id: token.content
            for token_id, token in added
            if token_id in chat.stop_tokens.ids or (token.special and token.content not in (OPENING, CLOSING))
        }
        self._templated = PrerenderedPrompts(chat)
        self._knows_tools = cache(self._probe_tools)  # Its copies share this, so that it warns once.
        self._spelled = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")

    def for_row(self, columns: dict[str, Any]) -> "Template":
        """The template with the row's own arguments, if it has any."""
        if not (arguments := arguments_of(columns)):
            return self
        variant = copy.copy(self)
        variant._chat = self._chat.with_arguments(arguments)
        return variant

    def has_marks(self, messages: Messages) -> bool:
        """Whether a row's prompt has been through the chat template already."""
        return len(messages) == 1 and self._templated.prompt(messages[0]["content"]) is not None

    def opening(self, messages: Messages, tools: Tools) -> list[int]:
        return self._encode(self._render(messages, tools, generate=True) + self.prefix)

    def glue(self, before: Messages, after: Messages, tools: Tools, ending: int | None) -> list[int] | None:
        """From the end of the reply to `before`, through `after`, to where the next reply begins.

        Only the end of what is rendered is used, since a template may rewrite earlier turns. `ending` is the token with
        which the model closed its turn, if it did. None if the template does not show where a reply ends.
        """
        marked = [*before, {"role": "assistant", "content": _MARK}]
        _, *rest = self._render([*marked, *after], tools, generate=True).split(_MARK)
        if len(rest) != 1:
            return None
        tokens = self._encode(rest[0] + self.prefix)
        first = next((at for at, token in enumerate(tokens) if token in self._special), None)
        if ending is None or first is None or self.text(tokens[:first]).strip():
            return tokens
        # A model may have several tokens that close a turn, and any stands for the template's.
        closes = tokens[first] == ending or tokens[first] in self._closing(marked, tools)
        return tokens[first + 1 :] if closes else tokens

    def text(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._special or thinking.is_mark(self._special[token])]
        text: str = self._chat.tokenizer.decode(shown)
        return text

    def opens_thinking(self, prompt: list[int]) -> bool:
        return thinking.opened_by_prompt(self._chat.tokenizer, prompt, self.prefix)

    def is_special(self, token: int) -> bool:
        return token in self._special

    def _closing(self, marked: Messages, tools: Tools) -> list[int]:
        return self._chat.encode(self._render(marked, tools, generate=False).rpartition(_MARK)[2])

    def _encode(self, text: str) -> list[int]:
        return [token for piece in text.split(_CUT) for token in self._chat.encode(piece)]

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """A special token that it spells out stays text, or a tool's result could end its turn and forge another."""
        if not isinstance(content := message.get("content"), str):
            return message
        return message | {"content": self._spelled.sub(lambda found: found[0][0] + _CUT + found[0][1:], content)}

    def _render(self, messages: Messages, tools: Tools, *, generate: bool) -> str:
        messages = list(map(self._as_text, messages))
        uses_tools = tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages)
        if uses_tools and not self._knows_tools():
            return self._chat.render(_spelled_out(messages, tools), generate=generate)
        return self._chat.render(messages, generate=generate, tools=tools)

    def _probe_tools(self) -> bool:
        if lack := self._lack():
            log.warning(
                "The chat template of %s %s, so tools are described in the first user message and called with %s",
                *(self._model, lack, OPENING),
            )
        return not lack

    def _lack(self) -> str | None:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tools = [{"type": "function", "function": {"name": "probe", "description": _MARK, "parameters": parameters}}]
        asked = [{"role": "user", "content": "a"}]
        call = Call("probe", {"x": "y"}, id="call00000")
        calling = {"role": "assistant", "content": "", "tool_calls": [call.written()]}
        result = {"role": "tool", "name": "probe", "tool_call_id": call.id, "content": f"{_MARK}result"}
        try:
            if _MARK not in self._chat.render(asked, generate=True, tools=tools):
                return "ignores tools"
            whole = self._chat.render([*asked, calling], generate=False, tools=tools)
            answered = [*asked, {"role": "assistant", "content": "b"}, result]
            if result["content"] not in self._chat.render(answered, generate=True, tools=tools):
                return "drops the results of tools"
        except UserError:
            return "refuses tools"
        start = whole.rfind('{"name"')
        written = whole[start : whole.rfind("}") + 1]
        framed = whole[:start].rstrip().endswith(OPENING) or '"parameters"' in written
        readable = framed and tool_calls.parse(written)[1] == [Call(call.name, call.arguments)]
        return None if readable else "writes calls in a form that nrl cannot read"


def _spelled_out(messages: Messages, tools: Tools) -> Messages:
    """In Hermes' form, with no role but the user's and the assistant's, which any template takes."""
    plain: Messages = []
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_its_calls, run)
    if tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        guide = f"You have these tools:\n{listed}\nTo call one, write {OPENING}{tool_calls.FORM}{CLOSING}\n\n"
        if (first := next((at for at, each in enumerate(plain) if each["role"] == "user"), None)) is None:
            raise UserError("the model's chat template takes no tools, and no user message is there to describe them")
        plain[first] = plain[first] | {"content": guide + plain[first]["content"]}
    return plain


def _with_its_calls(message: dict[str, Any]) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    written = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
    parts = [message.get("content"), *(f"{OPENING}{each}{CLOSING}" for each in written)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}
