"""Notices what a row has and the model never sees, since a prompt that lacks its context still trains."""

from collections.abc import Iterator
from typing import Any

from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.columns.roles import ANSWERS, ColumnRoles
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG
from nrl_trainer.data.conversations.row_parser import Conversation
from nrl_trainer.data.table import Row, column_key
from nrl_trainer.data.values import nested

# These belong to the conversation however short they are.
_OF_THE_CONVERSATION = ("context", "input", "passage", "history", "choices", "options")
_UNSUPPORTED = ("videos", "audios", "rejected_images", "rejected_tools")
_LONG_WORDS = 5
_LONG_CHARACTERS = 20


class UnseenColumns:
    def __init__(self, columns: list[str], roles: ColumnRoles, field: str) -> None:
        used = {*roles.rendered, roles.tools, roles.images, roles.answer}
        used |= {"prompts": set(ANSWERS), "demonstrations": {"rejected"}, "pairs": set()}[roles.use]
        self._names: dict[str, str] = {}  # As the file spells them, by their forms in lower case.
        for name in columns:
            if column_key(name) not in used and name not in used:
                self._names.setdefault(column_key(name), name)
        self._way_out = f"if it belongs in the prompt, name it in spec.data.{field}.promptTemplate"
        if roles.use == "demonstrations":
            self._way_out += ", or if it is the reply, in columns.reply"

    def warnings(self, row: Row, texts: list[str], consumed: tuple[str, ...]) -> list[str]:
        """`texts` are what the model sees of the row, and `consumed` the other columns that went into them."""
        lines = []
        for column, name in self._names.items():
            if column in _UNSUPPORTED and nested(row[name]):
                lines.append(f"the column {name} is left out, since nrl does not support it")
            elif texts and column not in consumed and _has_unseen_text(column, row[name], texts):
                lines.append(f"the model never sees the text in the column {name}; {self._way_out}")
        return lines


def left_out_by_template(chat: ChatRenderer, side: Conversation, text: str) -> list[str]:
    """A template passes over what it does not know, without a word. `text` is what it made of the conversation."""
    lines = [
        f"the row's {name} has no effect, since the model's chat template has no such argument"
        for name in side.template_arguments
        if not chat.has_argument(name)
    ]
    for message in side.messages:
        if message["role"] not in ("system", "developer") and not message.get("tool_calls"):
            continue
        # Not the whole of it, since a template may take switches such as /no_think out.
        words = sorted(message["content"].rpartition(CLOSE_TAG)[2].split(), key=len)[-2:]
        if words and not any(word in text for word in words):
            what = "the text beside a tool call" if message.get("tool_calls") else f"a {message['role']} message"
            lines.append(f"the model's chat template leaves out {what}; spec.model.chatTemplate takes another")
    return lines


def _has_unseen_text(column: str, value: Any, texts: list[str]) -> bool:
    pieces = (piece.strip() for piece in _pieces(nested(value)))
    relevant = (piece for piece in pieces if piece and (column in _OF_THE_CONVERSATION or _is_long(piece)))
    return any(all(piece not in text for text in texts) for piece in relevant)


def _pieces(value: Any) -> Iterator[str]:
    """The texts of a cell. An object that is no message is taken to be metadata."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, dict):
        yield from _pieces(value.get("content") or value.get("value") or value.get("text"))


def _is_long(text: str) -> bool:
    """Whether it is a sentence or more, and no id or label. Some scripts have no spaces between words."""
    return len(text) >= _LONG_CHARACTERS and (not text.isascii() or len(text.split(None, _LONG_WORDS)) >= _LONG_WORDS)
