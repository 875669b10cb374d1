"""A run's data, dealt out in an order that a cursor alone determines."""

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


class RowSource(Protocol[T]):
    def __len__(self) -> int:
        """Of one pass."""

    def take(self, cursor: int, count: int) -> list[T]:
        """The next `count` rows after the first `cursor`. One pass follows another without end."""


@dataclass(frozen=True)
class DataSets:
    chat: ChatRenderer
    prompts: RowSource[Prompt] | None  # `train` or `mixture`, for RL.
    examples: RowSource[Example] | None  # Or for sft and dpo.
    warm_up: RowSource[Example] | None
    expert: RowSource[Example] | None
    eval_prompts: dict[str, RowSource[Prompt]]  # By their names.
    eval_examples: dict[str, RowSource[Example]]
    fingerprint: str  # Of all sets but those of `eval`.
    eval_fingerprint: str


@dataclass(frozen=True)
class KeptRows(Generic[T]):
    """The rows of one set that were not dropped. They are read and tokenized as they are taken."""

    encoder: RowTokenizer
    survey: ValidationResult
    make: Callable[[RowTokenizer, TokenizedRow], T]
    seed: int | None  # None keeps the file's order.

    def __len__(self) -> int:
        return self.survey.kept

    def take(self, cursor: int, count: int) -> list[T]:
        table = self.encoder.table
        indices = map(self._index, range(cursor, cursor + count))
        rows = list(self.encoder.encode((index, table.rows[index]) for index in indices))
        if changed := next((row for row in rows if row.dropped), None):
            raise UserError(f"{table.locate(changed.index)}: the row has changed since the run began; put it back")
        return [self.make(self.encoder, row) for row in rows]

    def _index(self, position: int) -> int:
        epoch, place = divmod(position, len(self))
        if self.seed is not None:
            place = order.shuffled(place, len(self), derive_seed(self.seed, "order", self.encoder.field, epoch))
        return self.survey.index_of(place)


@dataclass(frozen=True)
class RowMixture(Generic[T]):
    sources: Sequence[RowSource[T]]
    weights: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def take(self, cursor: int, count: int) -> list[T]:
        places = order.interleaved(self.weights, cursor, count)
        starts = dict(reversed(places))
        counts = Counter(source for source, _ in places)
        rows = {source: iter(self.sources[source].take(starts[source], counts[source])) for source in counts}
        return [next(rows[source]) for source, _ in places]


def as_prompt(encoder: RowTokenizer, row: TokenizedRow) -> Prompt:
    columns = {name: row.row.get(name) for name in encoder.table.columns if name != "prompt"}
    where = encoder.table.locate(row.index)
    (side,) = row.sequences
    return Prompt(where, row.shape.content, side.tokens, columns, encoder.field, side.images)


def as_example(encoder: RowTokenizer, row: TokenizedRow) -> Example:
    return Example(encoder.table.locate(row.index), tuple(side.sample() for side in row.sequences), encoder.field)
