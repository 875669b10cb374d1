"""A model's weight files."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nrl_api.errors import UserError
from nrl_trainer.weights.pieces import Piece, Shape

_ROWS_AT_ONCE = 1024


class Files:
    """Reads no more of them than it is asked for."""

    def __init__(self, homes: dict[str, Any]) -> None:
        self._homes = homes

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(self._slices(name).get_shape()) for name in self._homes}

    def holds(self, name: str, shape: Shape) -> bool:
        return name in self and tuple(self._slices(name).get_shape()) == shape

    def require(self, name: str, shape: Shape) -> None:
        if not self.holds(name, shape):
            raise UserError(
                f"spec.model.name: its files lack {name} in the shape {list(shape)}, which its config.json calls for"
            )

    @torch.no_grad()
    def fill(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self.require(piece.name, piece.whole)
            piece.tensor.copy_(self._slices(piece.name)[piece.place])

    def equal(self, name: str, other: str) -> bool:
        ours, theirs = self._slices(name), self._slices(other)
        height = ours.get_shape()[0]
        rows = (slice(at, min(at + _ROWS_AT_ONCE, height)) for at in range(0, height, _ROWS_AT_ONCE))
        return ours.get_shape() == theirs.get_shape() and all(ours[some].equal(theirs[some]) for some in rows)

    def _slices(self, name: str) -> Any:
        return self._homes[name].get_slice(name)


@contextmanager
def opened(folder: Path) -> Iterator[Files]:
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(_open(path)) for path in _paths(folder)]
        except PermissionError as error:
            raise UserError(
                f"spec.model.name: user {os.geteuid()} may not read {error.filename}; allow it with chmod a+r"
            ) from None
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise UserError(f"spec.model.name: a weight file of {folder} is missing or damaged: {error}") from None
        yield Files({name: file for file in files for name in file.keys()})  # noqa: SIM118 - not a dict


def _open(path: Path) -> Any:
    path.open("rb").close()  # safetensors calls any file that it cannot open missing.
    return safe_open(path, "pt")


def _paths(folder: Path) -> list[Path]:
    """As transformers chooses them: a folder may also hold weights that are not the model's."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise UserError(f"spec.model.name: {folder} has neither {single.name} nor {index.name}")
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
