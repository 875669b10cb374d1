"""Recognizes a prompt that has been through the chat template already, and so must not go through it again."""

import re
from dataclasses import dataclass

from nrl_api.errors import UserError
from nrl_trainer.data.chat.probes import MARK, try_render
from nrl_trainer.data.chat.renderer import ChatRenderer, Span
from nrl_trainer.data.conversations import reasoning
from nrl_trainer.data.conversations.content_parts import IMAGES_KEY
from nrl_trainer.data.conversations.row_parser import Conversation
from nrl_trainer.data.values import common_prefix


@dataclass(frozen=True)
class _TemplateMarks:
    """What a template writes around the user's first message."""

    opening: str
    closing: str
    generation: str  # From the end of the message to where the completion begins.
    header: re.Pattern[str]  # The part of `generation` that finished turns have too, with any white space.


class PrerenderedPrompts:
    """Tells by the template's marks whether a prompt is rendered already, and completes one that is."""

    def __init__(self, chat: ChatRenderer) -> None:
        self._chat = chat
        self._bos = chat.tokenizer.bos_token or ""
        self._marks = _probe_marks(chat) if chat.has_template else None

    def prompt(self, text: str) -> str | None:
        """Returns the text as the model's prompt, or None unless it has the template's marks in their places.

        A question that merely mentions a mark is the user's message like any other.
        """
        marks = self._marks
        if not marks:
            return None
        added_token = self._chat.stop_tokens.added_token_pattern
        body = text.lstrip().removeprefix(self._bos)
        opening = marks.opening.removeprefix(self._bos).strip()
        closing = marks.closing.strip()
        has_opening = bool(added_token.match(text.lstrip()) or (opening and body.startswith(opening)))

        headers = list(marks.header.finditer(body))
        ends_with_header = bool(headers) and not body[headers[-1].end() :].strip()
        # A header of mere words, such as "Answer:", may end any question.
        header_is_distinct = bool(headers) and (not opening or bool(added_token.search(headers[-1][0])))
        if headers and (has_opening or (ends_with_header and header_is_distinct)):
            prompt = text
        elif has_opening and closing and text.rstrip().endswith(closing):
            prompt = text.rstrip().removesuffix(closing) + marks.generation.lstrip()
        else:
            return None
        lacks_bos = marks.opening.startswith(self._bos) and not prompt.lstrip().startswith(self._bos)
        return self._bos + prompt if lacks_bos else prompt

    def render(self, conversation: Conversation) -> tuple[str, list[Span]] | None:
        """Returns a prerendered prompt with its completion, and the learned span. Other rows give None."""
        messages = [message for message in conversation.messages if message["role"] != "system"]
        roles = [message["role"] for message in messages]
        if roles not in (["user"], ["user", "assistant"]) or IMAGES_KEY in messages[0]:
            return None
        prompt = self.prompt(messages[0]["content"])
        if prompt is None:
            return None
        has_system = len(messages) < len(conversation.messages) or self._chat.system_prompt
        if has_system or conversation.tools or conversation.template_arguments or messages[-1].get("tool_calls"):
            raise UserError(
                "the prompt has the chat template's marks already, so no system prompt, tool or template argument "
                "can be added to it; remove those, or give the prompt without the marks"
            )
        if not conversation.learned_turns:
            return prompt, []
        completion = reasoning.as_completion(messages[1], prompt)
        if not self._chat.stop_tokens.trailing(completion):
            completion += self._chat.stop_tokens.for_turn()
        text = prompt + completion
        return text, [(len(prompt), len(text.rstrip()))]


def _probe_marks(chat: ChatRenderer) -> _TemplateMarks | None:
    """Returns None for a template that writes nothing between a prompt and its completion."""
    user_message = {"role": "user", "content": MARK}
    assistant_message = {"role": "assistant", "content": MARK}
    prompt_parts = try_render(chat.apply_template, [user_message], generate=True).split(MARK)
    conversation_parts = try_render(chat.apply_template, [user_message, assistant_message]).split(MARK)
    if len(prompt_parts) != 2 or len(conversation_parts) != 3:
        return None
    opening, generation = prompt_parts
    # Where a thought opens in one and closes in the other, both begin alike, so half a tag is taken off.
    header_words = re.sub(r"<[^<>]*$", "", common_prefix(generation, conversation_parts[1])).split()
    if not header_words:
        return None
    after_message = try_render(chat.apply_template, [user_message]).rpartition(MARK)[2]
    return _TemplateMarks(
        opening=opening,
        closing=common_prefix(after_message, generation),
        generation=generation,
        header=re.compile(r"\s*".join(map(re.escape, header_words))),
    )
