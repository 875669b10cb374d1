"""Finds which tokens end an assistant's turn, and so must stop generation.

A model's files name some. A base model's files often lack the one that its chat template writes, and in some templates
only the next role's mark ends a turn. So the template is probed too.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.probes import CALL, MARK, TOOLS, USER_MESSAGE, RenderFn, try_render
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.data.values import common_prefix


class StopTokens:
    """The tokens at which a model stops, and which of them to write at the end of what it learns."""

    def __init__(self, tokenizer: Any, declared_ids: Collection[int], render: RenderFn | None) -> None:
        """`declared_ids` are the end tokens of the model's files. `render` is None without a chat template."""
        added_ids = {token: token_id for token, token_id in tokenizer.get_added_vocab().items() if token.strip()}
        declared_ids = {*declared_ids, tokenizer.eos_token_id} - {None}
        self.added_token_pattern = _pattern_for_any(added_ids)
        self._declared = sorted(token for token, token_id in added_ids.items() if token_id in declared_ids)
        self._eos: str | None = tokenizer.eos_token or next(iter(self._declared), None)

        self.last_turn_suffix = ""  # What the template writes after the content of a conversation's last turn.
        self._after_completion: str | None = None
        self._after_call: str | None = None
        before_next_turn = None
        if render:
            self._after_completion, before_next_turn = self._probe_completion(render)
            self._after_call = self._probe_tool_call(render)

        from_template = {token for token in (self._after_completion, before_next_turn, self._after_call) if token}
        self.ids = sorted({*declared_ids, *(added_ids[token] for token in from_template)})
        self._tokens = (*self._declared, *from_template)
        self.pattern = _pattern_for_any(self._tokens)

    def for_turn(self, *, has_calls: bool = False) -> str:
        """Returns the token to write after a turn that lacks one."""
        if has_calls and self._after_call:
            return self._after_call
        return self._after_completion or self.for_text()

    def for_text(self) -> str:
        """Returns the token to write after text that went through no template."""
        if not self._eos:
            raise UserError("the model has no end token, so it cannot learn to stop; set its tokenizer's eos_token")
        return self._eos

    def trailing(self, text: str) -> str:
        """Returns the stop token with which `text` ends, apart from white space. It is empty if there is none."""
        trimmed = text.rstrip()
        return max((token for token in self._tokens if trimmed.endswith(token)), key=len, default="")

    def _probe_completion(self, render: RenderFn) -> tuple[str | None, str | None]:
        """Returns the token that ends a conversation's last turn, and the one that ends a turn which another follows.

        It also sets `last_turn_suffix`.
        """
        messages = [USER_MESSAGE, {"role": "assistant", "content": MARK}]
        _, mark, suffix = try_render(render, messages).rpartition(MARK)
        if not mark:
            return None, None
        self.last_turn_suffix = suffix
        between_turns = _between_marks(try_render(render, [*messages, {"role": "user", "content": MARK}]))
        within_turn = self._tokens_after_reasoning(render)

        def stop_token_in(text: str) -> str | None:
            tokens: list[str] = [token for token in self.added_token_pattern.findall(text) if token not in within_turn]
            declared = [token for token in tokens if token in self._declared]
            return next(iter(declared or tokens), None)

        # Some templates add a token after the last turn alone. One that ends every turn is better.
        if after_every_turn := stop_token_in(common_prefix(suffix, between_turns)):
            return after_every_turn, after_every_turn
        before_next_turn = stop_token_in(self._leading_token(between_turns) or "")
        return stop_token_in(suffix) or before_next_turn, before_next_turn

    def _tokens_after_reasoning(self, render: RenderFn) -> list[str]:
        """Some templates close the reasoning as they close a message. To stop there would leave out the answer."""
        text = try_render(render, [USER_MESSAGE, {"role": "assistant", "content": MARK, REASONING: MARK}])
        return self.added_token_pattern.findall(_between_marks(text))

    def _probe_tool_call(self, render: RenderFn) -> str | None:
        """Returns the token that ends a turn of tool calls, if the template shows one."""
        call_message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        text = try_render(render, [USER_MESSAGE, call_message], tools=TOOLS).rstrip()
        _, mark, after_call = text.rpartition(MARK)
        if not mark:
            return None
        tokens: list[str] = self.added_token_pattern.findall(after_call)
        for token in tokens:
            if token == self._after_completion or token in self._declared:
                return token

        if not self.added_token_pattern.search(self.last_turn_suffix):
            # The template closes no turn, so the mark with which a tool's result begins must do that.
            result = {"role": "tool", "name": "probe", "tool_call_id": CALL["id"], "content": "b"}
            with_result = try_render(render, [USER_MESSAGE, call_message, result], tools=TOOLS)
            return self._leading_token(with_result.rpartition(MARK)[2].removeprefix(after_call))
        if tokens and text.endswith(tokens[-1]):
            # A token that closes each call would stop the model after the first of several.
            two_calls = try_render(render, [USER_MESSAGE, call_message | {"tool_calls": [CALL, CALL]}], tools=TOOLS)
            if two_calls.count(tokens[-1]) <= text.count(tokens[-1]):
                return tokens[-1]
        return None

    def _leading_token(self, text: str) -> str | None:
        token = self.added_token_pattern.match(text.lstrip())
        return token[0] if token else None


def _between_marks(text: str) -> str:
    """Returns what stands between the two marks of a probe. It is empty unless the template has written just two."""
    parts = text.split(MARK)
    return parts[1] if len(parts) == 3 else ""


def _pattern_for_any(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the tokens, or nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
