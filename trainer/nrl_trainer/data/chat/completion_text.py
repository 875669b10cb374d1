"""Turns a completion's tokens into the text that rewards read."""

from collections.abc import Collection, Sequence
from typing import Any

from nrl_trainer.data.chat.channels import Channels
from nrl_trainer.models import thinking

_CHANNEL_HEADER_TOKENS = 24  # Enough for one that is spelled out.


class CompletionDecoder:
    """Leaves out special tokens, but for those that show where the thinking ends."""

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int], completion_prefix: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._prefix = completion_prefix or ""
        self._channels = Channels(str(tokenizer.chat_template))
        self._hidden_tokens = {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and not thinking.is_mark(token.content) and token.content not in self._channels.marks
        }
        self._hidden_tokens.update(stop_tokens)  # A token that ends a turn need not be marked as special.

    def text(self, tokens: Sequence[int]) -> str:
        visible_tokens = [token for token in tokens if token not in self._hidden_tokens]
        return self._channels.as_think_tags(self._prefix + self._tokenizer.decode(visible_tokens))

    def starts_in_thinking(self, prompt: Sequence[int]) -> bool:
        """Whether the chat template has opened the thinking at the end of the prompt."""
        prompt_end = self._tokenizer.decode(list(prompt[-(_CHANNEL_HEADER_TOKENS + len(self._prefix.encode())) :]))
        opens_channel = self._channels.opens_thinking(prompt_end.removesuffix(self._prefix))
        return opens_channel or thinking.opened_by_prompt(self._tokenizer, prompt, self._prefix)
