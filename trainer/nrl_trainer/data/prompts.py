"""Turns rows into token ids, and deals them out in an order that a cursor alone determines."""

import hashlib
import json
import random
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from nrl_api.data import Data
from nrl_api.errors import UserError, one_line
from nrl_trainer.data import columns
from nrl_trainer.data.sources import Row, Table
from nrl_trainer.samples import derive_seed

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    where: str
    content: str | Messages
    tokens: list[int]
    columns: Row  # What rewards get.


class Prompts:
    def __init__(self, table: Table, spec: Data, tokenizer: Any, max_tokens: int, seed: int) -> None:
        """Reads every row once, so that a bad one shows before training and not in its tenth hour."""
        require_rows(table, spec)
        require_template(spec, tokenizer)
        self._table, self._system, self._tokenizer, self._seed = table, spec.system_prompt, tokenizer, seed
        self._prompt = columns.prompt_column(spec.train.columns, table.columns)
        self._answer = columns.answer_column(spec.train.columns, table.columns)

        digest = hashlib.sha256()
        lengths = []
        for index, row in enumerate(table.rows):
            digest.update(json.dumps(row, sort_keys=True, default=lambda value: type(value).__name__).encode())
            lengths.append(len(self._read(index, row).tokens))
        self.fingerprint = digest.hexdigest()
        self._kept = [index for index, length in enumerate(lengths) if length <= max_tokens]
        self.dropped = len(lengths) - len(self._kept)
        if not self._kept:
            raise UserError(
                f"spec.data.maxPromptTokens: every prompt has more than {max_tokens} tokens; "
                f"the shortest has {min(lengths)}"
            )

    def __len__(self) -> int:
        return len(self._kept)

    def take(self, cursor: int, count: int) -> list[Prompt]:
        """The next `count` prompts after the first `cursor`."""
        places = (divmod(position, len(self)) for position in range(cursor, cursor + count))
        indices = (self._kept[_order(len(self), self._seed, epoch)[place]] for epoch, place in places)
        return [self._read(index, self._table.rows[index]) for index in indices]

    def _read(self, index: int, row: Row) -> Prompt:
        import jinja2  # It comes with torch, and the checks must run where that is missing.

        where = self._table.locate(index)
        content = _content(row, self._prompt, where)
        others = {column: row.get(column) for column in self._table.columns if column != "prompt"}
        if self._answer:
            others["answer"] = row.get(self._answer)
        try:
            return Prompt(where, content, self._tokenize(content), others)
        except (ValueError, jinja2.TemplateError) as error:
            raise UserError(one_line(f"{where}: {error}")) from None

    def _tokenize(self, content: str | Messages) -> list[int]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            if not isinstance(content, str):
                raise ValueError("this prompt is a list of messages, but the model has no chat template")
            return self._encode(content, add_special_tokens=True)
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if messages[-1]["role"] == "assistant":
            raise ValueError("the messages end with the assistant's, which would give the answer away; remove it")
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        # The template has written the special tokens already.
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self._encode(rendered, add_special_tokens=False)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        text.encode()  # Names the fault of a lone surrogate, which the tokenizer would not.
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def require_rows(table: Table, spec: Data) -> None:
    if not len(table.rows):
        raise UserError(f"spec.data.train.path: {spec.train.path} has no rows")


def require_template(spec: Data, tokenizer: Any) -> None:
    if spec.system_prompt and not tokenizer.chat_template:
        raise UserError("spec.data.systemPrompt: the model has no chat template to put it in; remove it")


def require_contents(table: Table, column: str) -> None:
    """What can be said of the prompts without a tokenizer."""
    for index, row in enumerate(table.rows):
        _content(row, column, table.locate(index))


def _content(row: Row, column: str, where: str) -> str | Messages:
    content: str | Messages = row.get(column)  # type: ignore[assignment]
    if not (content.strip() if isinstance(content, str) else _is_conversation(content)):
        raise UserError(one_line(f"{where}: {column} must be text or a list of messages, but is {content!r}", 300))
    return content


def _is_conversation(content: object) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(m, dict) and all(isinstance(m.get(key), str) for key in ("role", "content")) for m in content)


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(size), size)
