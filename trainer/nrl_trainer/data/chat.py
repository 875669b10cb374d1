"""The model's chat template and tokenizer, with the run's settings."""

import hashlib
import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any

from nrl_api.data import Data
from nrl_api.errors import UserError, nearest, one_line
from nrl_trainer import vision
from nrl_trainer.data.messages import as_parts
from nrl_trainer.experience import Messages

Span = tuple[int, int]  # Of characters.

# Some templates write the day's date, which would give a resumed run other tokens. This is Llama 3's own stand-in.
_DATE = datetime(2024, 7, 26)


class Chat:
    def __init__(self, data: Data, tokenizer: Any) -> None:
        self.tokenizer, self.processor = tokenizer, vision.processor_of(tokenizer.name_or_path)
        self._system, self._arguments = data.system_prompt, data.template_args or {}
        if problems := self._unused():
            raise UserError(*problems)

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def messages_of(self, content: str | Messages) -> Messages:
        return [{"role": "user", "content": content}] if isinstance(content, str) else [dict(each) for each in content]

    def render(self, messages: Messages, *, generate: bool, tools: list[Any] | None = None) -> str:
        """`generate` adds what asks for the assistant's turn."""
        if not self.has_template:
            return self._without_template(messages, tools)
        if self._system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self._system}, *messages]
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
        end = self.tokenizer.eos_token or ""
        return text if text.endswith(end) else text + end

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens, since rendering has written them."""
        return self.encode_all([text], plain=[not self.has_template], places=False)[0][0]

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
        parts = [rules, tokenizer.special_tokens_map, tokenizer.chat_template, self._system, self._arguments]
        parts += [self.processor.to_json_string()] if self.processor else []
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _first(self) -> list[int]:
        whole, bare = (self.tokenizer.encode("a", add_special_tokens=added) for added in (True, False))
        return list(whole[: whole.index(bare[0])])

    @cached_property
    def _opening(self) -> str:
        return "".join(self.tokenizer.convert_ids_to_tokens(self._first))

    def _unused(self) -> list[str]:
        """A template passes over what it does not know, without a word."""
        if not self.has_template:
            given = {"systemPrompt": self._system, "templateArgs": self._arguments}
            return [f"spec.data.{key}: the model has no chat template for it; remove it" for key in given if given[key]]
        words = set(re.findall(r"\w+", str(self.tokenizer.chat_template).replace("\\n", " ")))
        problems = [
            one_line(f"spec.data.templateArgs.{name}: the model's chat template has no such argument; ")
            + (f" did you mean {near}?" if (near := nearest(name, words)) else " remove it")
            for name in self._arguments
            if name not in words
        ]
        if self._system and self._system.strip():
            try:
                text = self.render(self.messages_of("?"), generate=True)
                # Not the whole of it, since a template may take switches such as /no_think out.
                if not any(word in text for word in sorted(self._system.split(), key=len)[-2:]):
                    problems.append("spec.data.systemPrompt: the model's chat template leaves it out; remove it")
            except UserError as error:
                problems.append(f"spec.data.systemPrompt: {error}")
        return problems

    def _without_template(self, messages: Messages, tools: list[Any] | None) -> str:
        roles = [each["role"] for each in messages]
        if roles not in (["user"], ["user", "assistant"]) or tools or messages[-1].get("tool_calls"):
            raise UserError(
                "the model has no chat template, so it takes only a prompt and a reply, with no system message, "
                "further turns or tools; choose a chat model"
            )
        text = self.opened("".join(each["content"] for each in messages))
        return self.closed(text) if "assistant" in roles else text
