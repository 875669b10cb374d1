"""Knows a prompt that has been through the chat template already, and so must not go through it again."""

import re
from dataclasses import dataclass

from nrl_api.errors import UserError
from nrl_trainer.data.chat.probes import MARK, rendered
from nrl_trainer.data.chat.renderer import ChatRenderer, Span
from nrl_trainer.data.conversations import reasoning
from nrl_trainer.data.conversations.content_parts import SHOWN
from nrl_trainer.data.conversations.messages import shared_start
from nrl_trainer.data.conversations.row_parser import Conversation


@dataclass(frozen=True)
class _Marks:
    """What a template writes around the user's first message."""

    opening: str
    closing: str
    generation: str  # From the end of the message to where the model's reply begins.
    header: re.Pattern[str]  # The part of `generation` that finished turns have too, with any white space.


class PrerenderedPrompts:
    def __init__(self, chat: ChatRenderer) -> None:
        self._chat = chat
        self._bos = chat.tokenizer.bos_token or ""
        self._marks = _marks_of(chat) if chat.has_template else None

    def prompt(self, text: str) -> str | None:
        """The text as the model's prompt. It is None unless the text has the template's marks in their places.

        A question that merely mentions a mark is the user's message like any other.
        """
        marks = self._marks
        if not marks:
            return None
        body = text.lstrip().removeprefix(self._bos)
        opening = marks.opening.removeprefix(self._bos).strip()
        opens = bool(self._chat.stop_tokens.added_token.match(text.lstrip()) or (opening and body.startswith(opening)))
        headers = list(marks.header.finditer(body))
        ends_with_header = bool(headers) and not body[headers[-1].end() :].strip()
        # A header of mere words, such as "Answer:", may end any question.
        is_distinct = bool(headers) and (not opening or bool(self._chat.stop_tokens.added_token.search(headers[-1][0])))
        if headers and (opens or (ends_with_header and is_distinct)):
            whole = text
        elif opens and marks.closing.strip() and text.rstrip().endswith(marks.closing.strip()):
            whole = text.rstrip().removesuffix(marks.closing.strip()) + marks.generation.lstrip()
        else:
            return None
        lacks_bos = marks.opening.startswith(self._bos) and not whole.lstrip().startswith(self._bos)
        return self._bos + whole if lacks_bos else whole

    def rendered(self, side: Conversation) -> tuple[str, list[Span]] | None:
        """The text of a templated prompt and its reply, with what is learned. It is None for any other row."""
        messages = [message for message in side.messages if message["role"] != "system"]
        roles = [message["role"] for message in messages]
        if roles not in (["user"], ["user", "assistant"]) or SHOWN in messages[0]:
            return None
        prompt = self.prompt(messages[0]["content"])
        if prompt is None:
            return None
        has_system = len(messages) < len(side.messages) or self._chat.system_prompt
        if has_system or side.tools or side.template_arguments or messages[-1].get("tool_calls"):
            raise UserError(
                "the prompt has the chat template's marks already, so no system prompt, tool or template argument "
                "can be added to it; remove those, or give the prompt without the marks"
            )
        if not side.learned:
            return prompt, []
        endings = self._chat.stop_tokens
        completion = reasoning.completion(messages[1], prompt)
        text = prompt + (completion if endings.final(completion) else completion + endings.for_turn())
        return text, [(len(prompt), len(text.rstrip()))]


def _marks_of(chat: ChatRenderer) -> _Marks | None:
    """None for a template that writes nothing between a prompt and its reply."""
    asking = {"role": "user", "content": MARK}
    replying = {"role": "assistant", "content": MARK}
    asked = rendered(chat.apply_template, [asking], generate=True).split(MARK)
    answered = rendered(chat.apply_template, [asking, replying]).split(MARK)
    if len(asked) != 2 or len(answered) != 3:
        return None
    opening, generation = asked
    # Where a thought opens in one and closes in the other, both begin alike.
    words = re.sub(r"<[^<>]*$", "", shared_start(generation, answered[1])).split()
    closing = rendered(chat.apply_template, [asking]).rpartition(MARK)[2]
    header = re.compile(r"\s*".join(map(re.escape, words)))
    return _Marks(opening, shared_start(closing, generation), generation, header) if words else None
