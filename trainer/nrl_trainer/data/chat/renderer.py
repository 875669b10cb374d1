"""Applies the model's chat template and its tokenizer, with the run's settings."""

import copy
import hashlib
import json
import re
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from typing import Any

from nrl_api.errors import UserError, nearest, one_line
from nrl_api.spec.data import Data
from nrl_trainer.data.chat import probes
from nrl_trainer.data.chat.stop_tokens import StopTokens
from nrl_trainer.data.conversations import reasoning
from nrl_trainer.data.conversations.content_parts import with_content_as_parts
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.experience import Messages
from nrl_trainer.models import vision

Span = tuple[int, int]  # The start and the end of a part of a text, in characters.

# Some templates write the day's date, which would give a resumed run other tokens. This is Llama 3's own stand-in.
_FIXED_DATE = datetime(2024, 7, 26)
_ALWAYS_TOKENIZED_CHARACTERS = 2**18
_TOKENS_CHANGED_BY_A_CUT = 1024  # At most.
_MAX_CACHED_VARIANTS = 64  # Rows may all have arguments of their own.


class ChatRenderer:
    """Turns messages into text with `render`, and text into tokens with `encode`."""

    def __init__(self, data: Data, tokenizer: Any, declared_stop_tokens: Collection[int] = ()) -> None:
        """`declared_stop_tokens` are those that the model's files name."""
        self.tokenizer = tokenizer
        self.processor = vision.processor_of(tokenizer.name_or_path)  # Only a vision-language model has one.
        self.system_prompt = data.system_prompt
        self._arguments = data.template_args or {}
        self._variants: dict[str, ChatRenderer] = {}
        if problems := self._ignored_settings():
            raise UserError(*problems)
        self.stop_tokens = StopTokens(tokenizer, declared_stop_tokens, self.render if self.has_template else None)

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template takes reasoning, if it has one."""
        return probes.find_reasoning_key(self.apply_template)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides a text's tokens."""
        tokenizer = self.tokenizer
        parts = [
            tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab(),
            tokenizer.special_tokens_map,
            tokenizer.chat_template,
            self.system_prompt,
            self._arguments,
            self.stop_tokens.ids,
        ]
        if self.processor:
            parts.append(self.processor.to_json_string())
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def has_argument(self, name: str) -> bool:
        """Whether the template mentions this name."""
        return name in self._template_words

    def with_arguments(self, arguments: dict[str, Any]) -> "ChatRenderer":
        """Returns the renderer for a row whose own template arguments go before the run's."""
        if not arguments:
            return self
        key = repr(arguments)
        if key not in self._variants:
            if len(self._variants) == _MAX_CACHED_VARIANTS:
                self._variants.clear()
            variant = copy.copy(self)
            variant._arguments = self._arguments | arguments
            variant._variants = {}
            vars(variant).pop("reasoning_key", None)  # An argument may turn reasoning on or off.
            self._variants[key] = variant
        return self._variants[key]

    def messages_of(self, content: str | Messages) -> Messages:
        """Returns a prompt as new messages. A text is the user's."""
        if isinstance(content, str):
            return [{"role": "user", "content": content}]
        return [dict(message) for message in content]

    def render(self, messages: Messages, *, generate: bool, tools: list[Any] | None = None) -> str:
        """Returns the text of a conversation with the run's system prompt. `generate` adds the generation prompt."""
        if not self.has_template:
            return self._render_without_template(messages, tools)
        if self.system_prompt and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        return self.apply_template(list(map(self._adapt_to_template, messages)), generate=generate, tools=tools)

    def apply_template(self, messages: Messages, *, generate: bool, tools: list[Any] | None = None) -> str:
        """Renders the messages just as they are."""
        if self.processor:
            messages = list(map(with_content_as_parts, messages))
        try:
            arguments = {"strftime_now": _FIXED_DATE.strftime, **self._arguments}
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=generate, tokenize=False, **arguments
            )
        except Exception as error:  # noqa: BLE001 - a template is a program, and may raise anything
            raise UserError(one_line(f"the model's chat template refuses these messages: {error}", 400)) from None
        return vision.with_margins(self.processor, text) if self.processor else text

    def with_bos(self, text: str) -> str:
        """Returns plain text after the special tokens that the tokenizer would put before it."""
        return text if text.startswith(self._bos_text) else self._bos_text + text

    def with_eos(self, text: str) -> str:
        """Returns plain text that ends with a stop token."""
        return text if self.stop_tokens.trailing(text) else text + self.stop_tokens.for_text()

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a rendered text. It adds no special tokens, since rendering has written them."""
        ((tokens, _),) = self.encode_batch([text], is_plain=[not self.has_template], with_offsets=False)
        return tokens

    def encode_batch(
        self, texts: list[str], *, is_plain: list[bool], with_offsets: bool
    ) -> list[tuple[list[int], list[Span]]]:
        """Returns the tokens of each text, and if asked their offsets. A plain text came through no template."""
        if not texts:
            return []
        # SentencePiece gives a text's first word another token after a written BOS than after one that it adds.
        # So a plain text is tokenized without its BOS, whose tokens are then put back.
        bos_lengths = [
            len(self._bos_text) if plain and text.startswith(self._bos_text) else 0
            for text, plain in zip(texts, is_plain, strict=True)
        ]
        encoded = self.tokenizer(
            [text[bos_length:] for text, bos_length in zip(texts, bos_lengths, strict=True)],
            add_special_tokens=False,
            return_offsets_mapping=with_offsets,
            return_attention_mask=False,
            verbose=False,
        )
        results = []
        for index, (tokens, bos_length) in enumerate(zip(encoded["input_ids"], bos_lengths, strict=True)):
            offsets = encoded["offset_mapping"][index] if with_offsets else []
            if bos_length:
                tokens = self._bos_tokens + tokens
            if bos_length and with_offsets:
                shifted = [(start + bos_length, end + bos_length) for start, end in offsets]
                offsets = [(0, bos_length)] * len(self._bos_tokens) + shifted
            results.append((tokens, offsets))
        return results

    def truncate_if_huge(self, text: str, limit: int) -> str:
        """Returns the text, or if it is huge, a start of it that has far more than `limit` tokens.

        A tokenizer takes about 100 bytes of memory for each character. A cut changes only the tokens near it, so the
        whole text is past the limit too, and has the same first `limit` tokens.
        """
        length = _ALWAYS_TOKENIZED_CHARACTERS
        while length < len(text):
            if len(self.encode(text[:length])) > 2 * limit + _TOKENS_CHANGED_BY_A_CUT:
                return text[:length]
            length *= 2
        return text

    @cached_property
    def _bos_tokens(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text, of which there may be none or several."""
        with_special = self.tokenizer.encode("a", add_special_tokens=True)
        without_special = self.tokenizer.encode("a", add_special_tokens=False)
        return list(with_special[: with_special.index(without_special[0])])

    @cached_property
    def _bos_text(self) -> str:
        return "".join(self.tokenizer.convert_ids_to_tokens(self._bos_tokens))

    @cached_property
    def _template_words(self) -> set[str]:
        return set(re.findall(r"\w+", str(self.tokenizer.chat_template or "").replace("\\n", " ")))

    @cached_property
    def _tool_call_format(self) -> probes.ToolCallFormat:
        return probes.find_tool_call_format(self.apply_template)

    def _adapt_to_template(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns the message with its reasoning and its tool calls as the template takes them."""
        if REASONING in message and self.reasoning_key:
            message = {self.reasoning_key if key == REASONING else key: value for key, value in message.items()}
        return self._tool_call_format.convert(message) if message.get("tool_calls") else message

    def _ignored_settings(self) -> list[str]:
        """Returns a problem for each setting without effect. A template silently ignores what it does not know."""
        if not self.has_template:
            settings = {"systemPrompt": self.system_prompt, "templateArgs": self._arguments}
            return [
                f"spec.data.{name}: the model has no chat template for it; remove it"
                for name, value in settings.items()
                if value
            ]
        problems = []
        for name in self._arguments:
            if not self.has_argument(name):
                problem = one_line(f"spec.data.templateArgs.{name}: the model's chat template has no such argument; ")
                similar = nearest(name, self._template_words)
                problems.append(f"{problem} did you mean {similar}?" if similar else f"{problem} remove it")
        if self.system_prompt and self.system_prompt.strip():
            try:
                if not probes.shows_text(self.render(self.messages_of("?"), generate=True), self.system_prompt):
                    problems.append("spec.data.systemPrompt: the model's chat template leaves it out; remove it")
            except UserError as error:
                problems.append(f"spec.data.systemPrompt: {error}")
        return problems

    def _render_without_template(self, messages: Messages, tools: list[Any] | None) -> str:
        roles = [message["role"] for message in messages]
        if roles not in (["user"], ["user", "assistant"]) or tools or messages[-1].get("tool_calls"):
            raise UserError(
                "the model has no chat template, so it takes only a prompt and a completion, with no system message, "
                "further turns or tools; give one in spec.model.chatTemplate"
            )
        prompt = self.with_bos(messages[0]["content"])
        if roles == ["user"]:
            return prompt
        return self.with_eos(prompt + reasoning.as_completion(messages[1], prompt))
