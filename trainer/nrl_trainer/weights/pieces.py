"""What a rank holds of a weight. Loading, saving, export and the sync are all copies to or from pieces."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nrl_api.errors import UserError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """A box within a weight."""

    name: str
    whole: Shape
    corner: Shape
    tensor: Tensor  # A view of the rank's own memory.
    duplicate: bool = False  # Another rank holds the same numbers, and speaks for them.

    @property
    def place(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.corner, self.tensor.shape, strict=True))


def by_name(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    found: dict[str, list[Piece]] = {}
    for piece in pieces:
        found.setdefault(piece.name, []).append(piece)
    return found


@torch.no_grad()
def read(folder: Path, pieces: Iterable[Piece]) -> None:
    """Fills the pieces from a model's files, and reads no more of them than that takes."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in _weight_files(folder)]
        homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict
        for piece in pieces:
            stored = homes[piece.name].get_slice(piece.name) if piece.name in homes else None
            if stored is None or tuple(stored.get_shape()) != piece.whole:
                raise UserError(
                    f"spec.model.name: its files lack {piece.name} in the shape {list(piece.whole)}, "
                    "which its config.json calls for"
                )
            piece.tensor.copy_(stored[piece.place])


def _weight_files(folder: Path) -> list[Path]:
    """As transformers chooses them: a folder may also hold weights that are not the model's."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise UserError(f"spec.model.name: {folder} has neither {single.name} nor {index.name}")
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
