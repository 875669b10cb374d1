"""Which tokens end an assistant's turn, and so must stop generation.

A model's files name some. A base model's files often lack the one that its chat template writes, and in some templates
only the next role's mark ends a turn. So the template is asked too.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from nrl_api.errors import UserError
from nrl_trainer.data.chat.probes import CALL, MARK, QUESTION, TOOLS, Render, rendered
from nrl_trainer.data.conversations.messages import shared_start
from nrl_trainer.data.conversations.reasoning import REASONING


class StopTokens:
    def __init__(self, tokenizer: Any, declared_ids: Collection[int], render: Render | None) -> None:
        """`declared_ids` are the end tokens of the model's files. `render` is None without a chat template."""
        ids = {token: id_ for token, id_ in tokenizer.get_added_vocab().items() if token.strip()}
        declared_ids = {*declared_ids, tokenizer.eos_token_id} - {None}
        self.added_token = _any_of(ids)
        self._declared = sorted(token for token, id_ in ids.items() if id_ in declared_ids)
        self._eos: str | None = tokenizer.eos_token or next(iter(self._declared), None)
        self.closing = ""  # What the template writes after the content of a conversation's last turn.
        self._after_reply, before_next_turn = self._reply_endings(render) if render else (None, None)
        self._after_call = self._call_ending(render) if render else None
        from_template = {token for token in (self._after_reply, before_next_turn, self._after_call) if token}
        self.ids = sorted({*declared_ids, *(ids[token] for token in from_template)})
        self._stops = (*self._declared, *from_template)
        self.stop_token = _any_of(self._stops)

    def for_turn(self, *, has_calls: bool = False) -> str:
        """The token to write after a turn that lacks one."""
        return (has_calls and self._after_call) or self._after_reply or self.for_text()

    def for_text(self) -> str:
        """The token to write after text that went through no template."""
        if not self._eos:
            raise UserError("the model has no end token, so it cannot learn to stop; set its tokenizer's eos_token")
        return self._eos

    def final(self, text: str) -> str:
        """The stop token with which `text` ends, apart from white space. It is empty if there is none."""
        trimmed = text.rstrip()
        return max((token for token in self._stops if trimmed.endswith(token)), key=len, default="")

    def _reply_endings(self, render: Render) -> tuple[str | None, str | None]:
        """The token that ends a conversation's last turn, and the one that ends a turn which another follows."""
        answered = [QUESTION, {"role": "assistant", "content": MARK}]
        _, mark, closing = rendered(render, answered).rpartition(MARK)
        if not mark:
            return None, None
        self.closing = closing
        continued = rendered(render, [*answered, {"role": "user", "content": MARK}]).split(MARK)
        between = continued[1] if len(continued) == 3 else ""
        within_turn = self._tokens_after_reasoning(render)

        def ending_in(text: str) -> str | None:
            tokens: list[str] = [token for token in self.added_token.findall(text) if token not in within_turn]
            return next((token for token in tokens if token in self._declared), tokens[0] if tokens else None)

        # Some templates add a token after the last turn alone. One that ends every turn is better.
        if of_every_turn := ending_in(shared_start(closing, between)):
            return of_every_turn, of_every_turn
        before_next_turn = ending_in(self._leading_token(between) or "")
        return ending_in(closing) or before_next_turn, before_next_turn

    def _tokens_after_reasoning(self, render: Render) -> list[str]:
        """Some templates close the reasoning as they close a message. To stop there would leave out the answer."""
        pieces = rendered(render, [QUESTION, {"role": "assistant", "content": MARK, REASONING: MARK}]).split(MARK)
        return self.added_token.findall(pieces[1]) if len(pieces) == 3 else []

    def _call_ending(self, render: Render) -> str | None:
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        called = rendered(render, [QUESTION, calling], tools=TOOLS).rstrip()
        if MARK not in called:
            return None
        tokens: list[str] = self.added_token.findall(called.rpartition(MARK)[2])
        if known := [token for token in tokens if token == self._after_reply or token in self._declared]:
            return known[0]
        if tokens and called.endswith(tokens[-1]) and self.added_token.search(self.closing):
            # A token that closes each call would stop the model after the first of several.
            twice = rendered(render, [QUESTION, calling | {"tool_calls": [CALL, CALL]}], tools=TOOLS)
            if twice.count(tokens[-1]) <= called.count(tokens[-1]):
                return tokens[-1]
        if self.added_token.search(self.closing):
            return None
        result = {"role": "tool", "name": "probe", "tool_call_id": CALL["id"], "content": "b"}
        answered = rendered(render, [QUESTION, calling, result], tools=TOOLS)
        call_end = called.rpartition(MARK)[2]
        return self._leading_token(answered.rpartition(MARK)[2].removeprefix(call_end))

    def _leading_token(self, text: str) -> str | None:
        token = self.added_token.match(text.lstrip())
        return token[0] if token else None


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
