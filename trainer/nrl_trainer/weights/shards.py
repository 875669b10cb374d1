"""What a rank holds of a weight. Loading, saving, export and the sync are all copies to or from pieces."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    """A box within a weight."""

    name: str
    whole: Shape
    corner: Shape
    tensor: Tensor  # A view of the rank's own memory.
    duplicate: bool = False  # Another rank holds the same numbers, and speaks for them.
    compute: Callable[[], Tensor] | None = None  # Its numbers, where `tensor` has only a part of their sum.

    def numbers(self) -> Tensor:
        return self.compute() if self.compute else self.tensor

    @property
    def place(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.corner, self.tensor.shape, strict=True))


def by_name(pieces: Iterable[Shard]) -> dict[str, list[Shard]]:
    found: dict[str, list[Shard]] = {}
    for piece in pieces:
        found.setdefault(piece.name, []).append(piece)
    return found
