"""Gives the training loop its prompts and examples, in an order that a cursor alone determines."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from nrl_api.errors import UserError
from nrl_trainer.data import order
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.tokenization import RowTokenizer, TokenizedRow
from nrl_trainer.data.validation import ValidationResult
from nrl_trainer.experience import Example, Prompt
from nrl_trainer.samples import derive_seed

T = TypeVar("T")
Item = TypeVar("Item")


class RowSource(Protocol[T]):
    """Prompts or examples in a fixed order, in which one epoch follows another without end."""

    def __len__(self) -> int:
        """Returns the number of rows in one epoch."""

    def take(self, cursor: int, count: int) -> list[T]:
        """Returns the next `count` rows after the first `cursor`."""

    def identify(self, cursor: int, count: int) -> list[tuple[str, int]]:
        """Returns for each of those rows the field of its data set and its index there, without reading it."""


@dataclass(frozen=True)
class DataSets:
    """All data of a run."""

    chat: ChatRenderer
    prompts: RowSource[Prompt] | None  # `train` or `mixture`, for RL.
    examples: RowSource[Example] | None  # `train` or `mixture`, for SFT and DPO.
    warm_up: RowSource[Example] | None
    expert: RowSource[Example] | None
    eval_prompts: dict[str, RowSource[Prompt]]  # By their names.
    eval_examples: dict[str, RowSource[Example]]
    fingerprint: str  # It covers all sets but those of `eval`.
    eval_fingerprint: str


@dataclass(frozen=True)
class KeptRows(Generic[T]):
    """The rows of one set that were not dropped. They are read and tokenized as they are taken."""

    tokenizer: RowTokenizer
    validation: ValidationResult
    convert: Callable[[RowTokenizer, TokenizedRow], T]  # `as_prompt` or `as_example`.
    seed: int | None  # None keeps the file's order.

    def __len__(self) -> int:
        return self.validation.kept

    def take(self, cursor: int, count: int) -> list[T]:
        table = self.tokenizer.table
        indices = map(self._table_index, range(cursor, cursor + count))
        rows = list(self.tokenizer.tokenize((index, table.rows[index]) for index in indices))
        for row in rows:
            if row.dropped:
                raise UserError(f"{table.locate(row.index)}: the row has changed since the run began; put it back")
        return [self.convert(self.tokenizer, row) for row in rows]

    def identify(self, cursor: int, count: int) -> list[tuple[str, int]]:
        return [(self.tokenizer.field, self._table_index(position)) for position in range(cursor, cursor + count)]

    def _table_index(self, position: int) -> int:
        epoch, index = divmod(position, len(self))
        if self.seed is not None:
            index = order.shuffled(index, len(self), derive_seed(self.seed, "order", self.tokenizer.field, epoch))
        return self.validation.table_index(index)


@dataclass(frozen=True)
class RowMixture(Generic[T]):
    """The rows of several sets, interleaved in proportion to their weights."""

    sources: Sequence[RowSource[T]]
    weights: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def take(self, cursor: int, count: int) -> list[T]:
        return self._interleave([source.take for source in self.sources], cursor, count)

    def identify(self, cursor: int, count: int) -> list[tuple[str, int]]:
        return self._interleave([source.identify for source in self.sources], cursor, count)

    def _interleave(self, readers: Sequence[Callable[[int, int], list[Item]]], cursor: int, count: int) -> list[Item]:
        """Each of `readers` takes a cursor and a count within its source."""
        picks = order.interleaved(self.weights, cursor, count)
        cursors = dict(reversed(picks))  # The first pick from each source has its cursor.
        counts = Counter(source for source, _ in picks)
        rows = {source: iter(readers[source](cursors[source], counts[source])) for source in counts}
        return [next(rows[source]) for source, _ in picks]


def as_prompt(tokenizer: RowTokenizer, row: TokenizedRow) -> Prompt:
    """Returns a row for RL, with the columns that rewards get."""
    columns = {name: row.row.get(name) for name in tokenizer.table.columns if name != "prompt"}
    where = tokenizer.table.locate(row.index)
    (sequence,) = row.sequences
    return Prompt(where, row.parsed.content, sequence.tokens, columns, tokenizer.field, sequence.images, row.index)


def as_example(tokenizer: RowTokenizer, row: TokenizedRow) -> Example:
    """Returns a row for SFT, which has one sample, or for DPO, which has the chosen and the rejected."""
    samples = tuple(sequence.as_sample() for sequence in row.sequences)
    return Example(tokenizer.table.locate(row.index), samples, tokenizer.field)
