"""The model's chat template and tokenizer, with the run's settings."""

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
from nrl_trainer.data.conversations.content_parts import as_parts
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.experience import Messages
from nrl_trainer.models import vision

Span = tuple[int, int]  # Of characters.

# Some templates write the day's date, which would give a resumed run other tokens. This is Llama 3's own stand-in.
_DATE = datetime(2024, 7, 26)
_ALWAYS_TOKENIZED = 2**18  # Characters.
_TOKENS_NEAR_A_CUT = 1024
_MOST_VARIANTS = 64  # Rows may all have arguments of their own.


class ChatRenderer:
    def __init__(self, data: Data, tokenizer: Any, declared_stop_tokens: Collection[int] = ()) -> None:
        """`declared_stop_tokens` are those that the model's files name."""
        self.tokenizer = tokenizer
        self.processor = vision.processor_of(tokenizer.name_or_path)
        self.system_prompt = data.system_prompt
        self._arguments = data.template_args or {}
        self._variants: dict[str, ChatRenderer] = {}
        if problems := self._unused():
            raise UserError(*problems)
        self.stop_tokens = StopTokens(tokenizer, declared_stop_tokens, self.render if self.has_template else None)

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template takes reasoning, if it has one."""
        return probes.reasoning_key(self.apply_template)

    def has_argument(self, name: str) -> bool:
        return name in self._words

    def with_arguments(self, arguments: dict[str, Any]) -> "ChatRenderer":
        """The chat for a row whose own template arguments go before the run's."""
        if not arguments:
            return self
        key = repr(arguments)
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            variant = copy.copy(self)
            variant._arguments = self._arguments | arguments
            variant._variants = {}
            vars(variant).pop("reasoning_key", None)  # An argument may turn reasoning on or off.
            self._variants[key] = variant
        return self._variants[key]

    def messages_of(self, content: str | Messages) -> Messages:
        return [{"role": "user", "content": content}] if isinstance(content, str) else [dict(each) for each in content]

    def render(self, messages: Messages, *, generate: bool, tools: list[Any] | None = None) -> str:
        """`generate` adds what asks for the assistant's turn."""
        if not self.has_template:
            return self._without_template(messages, tools)
        if self.system_prompt and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        return self.apply_template(list(map(self._in_the_templates_form, messages)), generate=generate, tools=tools)

    def apply_template(self, messages: Messages, *, generate: bool, tools: list[Any] | None = None) -> str:
        """Renders the messages just as they are."""
        if self.processor:
            messages = list(map(as_parts, messages))
        try:
            arguments = {"strftime_now": _DATE.strftime, **self._arguments}
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=generate, tokenize=False, **arguments
            )
        except Exception as error:  # noqa: BLE001 - a template is a program, and may raise anything
            raise UserError(one_line(f"the model's chat template refuses these messages: {error}", 400)) from None
        return text

    def opened(self, text: str) -> str:
        """Plain text, after the special tokens that the tokenizer would put before it."""
        return text if text.startswith(self._opening) else self._opening + text

    def closed(self, text: str) -> str:
        """Plain text that ends with a stop token."""
        return text if self.stop_tokens.final(text) else text + self.stop_tokens.for_text()

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens, since rendering has written them."""
        return self.encode_all([text], plain=[not self.has_template], places=False)[0][0]

    def truncate_if_huge(self, text: str, limit: int) -> str:
        """The text, or if it is huge, a start of it that has far more than `limit` tokens.

        A tokenizer takes about 100 bytes of memory for each character. A cut changes only the tokens near it, so the
        whole text is past the limit too, and has the same first `limit` tokens.
        """
        length = _ALWAYS_TOKENIZED
        while length < len(text):
            if len(self.encode(text[:length])) > 2 * limit + _TOKENS_NEAR_A_CUT:
                return text[:length]
            length *= 2
        return text

    def encode_all(self, texts: list[str], *, plain: list[bool], places: bool) -> list[tuple[list[int], list[Span]]]:
        """The tokens of each text, and with `places` where each stands. A `plain` text came through no template."""
        # SentencePiece gives a text's first word another token after a written BOS than after one that it adds.
        skips = [
            len(self._opening) * (flag and t.startswith(self._opening)) for t, flag in zip(texts, plain, strict=True)
        ]
        bare = [text[skip:] for text, skip in zip(texts, skips, strict=True)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = self.tokenizer(bare, return_offsets_mapping=places, **options) if bare else {"input_ids": []}
        found = []
        for at, (tokens, skip) in enumerate(zip(encoded["input_ids"], skips, strict=True)):
            spans = encoded["offset_mapping"][at] if places else []
            if skip:
                tokens = self._first + tokens
                spans = [(0, skip)] * len(self._first) + [(a + skip, b + skip) for a, b in spans] if places else []
            found.append((tokens, spans))
        return found

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides a text's tokens."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        parts = [rules, tokenizer.special_tokens_map, tokenizer.chat_template, self.system_prompt, self._arguments]
        parts += [self.stop_tokens.ids]
        parts += [self.processor.to_json_string()] if self.processor else []
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _first(self) -> list[int]:
        whole, bare = (self.tokenizer.encode("a", add_special_tokens=added) for added in (True, False))
        return list(whole[: whole.index(bare[0])])

    @cached_property
    def _opening(self) -> str:
        return "".join(self.tokenizer.convert_ids_to_tokens(self._first))

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", str(self.tokenizer.chat_template or "").replace("\\n", " ")))

    @cached_property
    def _call_form(self) -> probes.CallForm:
        return probes.call_form(self.apply_template)

    def _in_the_templates_form(self, message: dict[str, Any]) -> dict[str, Any]:
        if REASONING in message and self.reasoning_key:
            message = {self.reasoning_key if key == REASONING else key: value for key, value in message.items()}
        return self._call_form.applied(message) if message.get("tool_calls") else message

    def _unused(self) -> list[str]:
        """A template passes over what it does not know, without a word."""
        if not self.has_template:
            given = {"systemPrompt": self.system_prompt, "templateArgs": self._arguments}
            return [f"spec.data.{key}: the model has no chat template for it; remove it" for key in given if given[key]]
        problems = [
            one_line(f"spec.data.templateArgs.{name}: the model's chat template has no such argument; ")
            + (f" did you mean {near}?" if (near := nearest(name, self._words)) else " remove it")
            for name in self._arguments
            if not self.has_argument(name)
        ]
        if self.system_prompt and self.system_prompt.strip():
            try:
                text = self.render(self.messages_of("?"), generate=True)
                # Not the whole of it, since a template may take switches such as /no_think out.
                if not any(word in text for word in sorted(self.system_prompt.split(), key=len)[-2:]):
                    problems.append("spec.data.systemPrompt: the model's chat template leaves it out; remove it")
            except UserError as error:
                problems.append(f"spec.data.systemPrompt: {error}")
        return problems

    def _without_template(self, messages: Messages, tools: list[Any] | None) -> str:
        roles = [each["role"] for each in messages]
        if roles not in (["user"], ["user", "assistant"]) or tools or messages[-1].get("tool_calls"):
            raise UserError(
                "the model has no chat template, so it takes only a prompt and a reply, with no system message, "
                "further turns or tools; give one in spec.model.chatTemplate"
            )
        prompt = self.opened(messages[0]["content"])
        return self.closed(prompt + reasoning.completion(messages[1], prompt)) if "assistant" in roles else prompt
