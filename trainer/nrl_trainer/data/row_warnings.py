"""Warns of what a row has and the model never sees, since a prompt that lacks its context still trains."""

from collections.abc import Iterator
from typing import Any

from nrl_trainer.data.chat import probes
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.columns.roles import ANSWER_COLUMNS, ColumnRoles
from nrl_trainer.data.conversations.reasoning import CLOSE_TAG
from nrl_trainer.data.conversations.row_parser import Conversation
from nrl_trainer.data.table import Row, column_key
from nrl_trainer.data.values import decode_nested

# These belong to the conversation however short they are.
_CONTEXT_COLUMNS = ("context", "input", "passage", "history", "choices", "options")
_UNSUPPORTED_COLUMNS = ("videos", "audios", "rejected_images", "rejected_tools")
_MIN_SENTENCE_WORDS = 5
_MIN_SENTENCE_CHARACTERS = 20


class UnusedColumns:
    """The columns of a data set that have no role, and whose text may yet have been meant for the model."""

    def __init__(self, columns: list[str], roles: ColumnRoles, field: str) -> None:
        expected = {*roles.rendered, roles.tools, roles.images, roles.answer}
        self._hint = f"if it belongs in the prompt, name it in spec.data.{field}.promptTemplate"
        if roles.use == "prompts":
            expected.update(ANSWER_COLUMNS)
        elif roles.use == "demonstrations":
            expected.add("rejected")
            self._hint += ", or if it is the completion, in columns.reply"
        self._names: dict[str, str] = {}  # As the file spells them, by `column_key`.
        for name in columns:
            if column_key(name) not in expected and name not in expected:
                self._names.setdefault(column_key(name), name)

    def warnings(self, row: Row, texts: list[str], also_used: tuple[str, ...]) -> list[str]:
        """Returns the warnings for a row. The model sees `texts`, into which the columns `also_used` went too."""
        warnings = []
        for key, name in self._names.items():
            if key in _UNSUPPORTED_COLUMNS and decode_nested(row[name]):
                warnings.append(f"the column {name} is left out, since nrl does not support it")
            elif texts and key not in also_used and _has_unseen_text(key, row[name], texts):
                warnings.append(f"the model never sees the text in the column {name}; {self._hint}")
        return warnings


def template_omissions(chat: ChatRenderer, conversation: Conversation, text: str) -> list[str]:
    """Returns a warning for each thing that the template passed over in silence when it rendered `text`."""
    warnings = [
        f"the row's {name} has no effect, since the model's chat template has no such argument"
        for name in conversation.template_arguments
        if not chat.has_argument(name)
    ]
    for message in conversation.messages:
        if message["role"] not in ("system", "developer") and not message.get("tool_calls"):
            continue
        _, _, after_reasoning = message["content"].rpartition(CLOSE_TAG)
        if not probes.shows_text(text, after_reasoning):
            what = "the text beside a tool call" if message.get("tool_calls") else f"a {message['role']} message"
            warnings.append(f"the model's chat template leaves out {what}; spec.model.chatTemplate takes another")
    return warnings


def _has_unseen_text(column: str, cell: Any, texts: list[str]) -> bool:
    for cell_text in map(str.strip, _texts_in(decode_nested(cell))):
        matters = cell_text and (column in _CONTEXT_COLUMNS or _is_sentence(cell_text))
        if matters and not any(cell_text in text for text in texts):
            return True
    return False


def _texts_in(value: Any) -> Iterator[str]:
    """Yields the texts of a cell. An object that is no message is taken to be metadata."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        yield from _texts_in(value.get("content") or value.get("value") or value.get("text"))


def _is_sentence(text: str) -> bool:
    """Whether the text is a sentence or more, and no id or label. Some scripts have no spaces between words."""
    if len(text) < _MIN_SENTENCE_CHARACTERS:
        return False
    return not text.isascii() or len(text.split(None, _MIN_SENTENCE_WORDS)) >= _MIN_SENTENCE_WORDS
