"""Reads a model's safetensors files, as the hub lays them out: their headers, or slices of their tensors."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open

from nrl_api.errors import UserError

Shape = tuple[int, ...]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_ROWS_AT_ONCE = 1024
_REQUESTS_AT_ONCE = 8


class RemoteHeader(Protocol):
    """The header of a weight file that has not been downloaded."""

    def shapes(self) -> dict[str, Shape]: ...


class WeightHeaders:
    """The names and shapes of the tensors in a model's weight files."""

    def __init__(self, shapes: dict[str, Shape]) -> None:
        self._shapes = shapes

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def shapes(self) -> dict[str, Shape]:
        return dict(self._shapes)

    def holds(self, name: str, shape: Shape) -> bool:
        return self._shapes.get(name) == shape

    def require(self, name: str, shape: Shape) -> None:
        if not self.holds(name, shape):
            raise UserError(
                f"spec.model.name: its files lack {name} in the shape {list(shape)}, which its config.json calls for"
            )

    def require_tied_head(self, embedding: str = EMBEDDING) -> None:
        """Raises unless the files tie the head to the embedding. Megatron follows the config, whatever they hold."""
        if HEAD in self and not (embedding in self and self.equal(embedding, HEAD)):
            raise UserError(
                f"spec.model.name: its config.json ties {HEAD} to {embedding}, but its files do not; "
                "mend tie_word_embeddings, or use fsdp"
            )

    def equal(self, name: str, other: str) -> bool:
        """Whether two tensors are equal, as far as the headers show."""
        return self._shapes[name] == self._shapes[other]


class WeightFileReader(WeightHeaders):
    """A model's open weight files. It reads no more of them than it is asked for."""

    def __init__(self, file_by_weight: dict[str, Any]) -> None:
        self._file_by_weight = file_by_weight
        super().__init__({name: tuple(self._lazy_tensor(name).get_shape()) for name in file_by_weight})

    def read(self, name: str, slices: tuple[slice, ...]) -> Any:
        return self._lazy_tensor(name)[slices]

    def dtype(self, name: str) -> Any:
        return self.read(name, (slice(0, 1),) * len(self._shapes[name])).dtype

    def equal(self, name: str, other: str) -> bool:
        """Whether two tensors are equal. It compares a few rows at a time, to bound the memory."""
        first = self._lazy_tensor(name)
        second = self._lazy_tensor(other)
        if first.get_shape() != second.get_shape():
            return False
        height = first.get_shape()[0]
        chunks = (slice(start, min(start + _ROWS_AT_ONCE, height)) for start in range(0, height, _ROWS_AT_ONCE))
        return all(first[rows].equal(second[rows]) for rows in chunks)

    def _lazy_tensor(self, name: str) -> Any:
        return self._file_by_weight[name].get_slice(name)


@contextmanager
def opened(folder: Path) -> Iterator[WeightFileReader]:
    """Opens the weight files in `folder`."""
    with ExitStack() as stack:
        with _reading(folder):
            files = [stack.enter_context(_open(path)) for path in _paths(folder)]
        yield WeightFileReader({name: file for file in files for name in file.keys()})  # noqa: SIM118 - not a dict


def headers(folder: Path, remote: Mapping[str, RemoteHeader] | None = None) -> WeightHeaders:
    """Reads only the files' headers. `remote` has the model's files that the folder lacks, by their names."""
    remote = remote or {}

    def shapes_in(path: Path) -> dict[str, Shape]:
        if path.name in remote:
            return remote[path.name].shapes()
        with _open(path) as file:
            return WeightFileReader(dict.fromkeys(file.keys(), file)).shapes()

    with _reading(folder), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        shapes_by_file = pool.map(shapes_in, _paths(folder, remote))
        return WeightHeaders({name: shape for shapes in shapes_by_file for name, shape in shapes.items()})


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UserError(
            f"spec.model.name: user {os.geteuid()} may not read {error.filename}; allow it with chmod a+r"
        ) from None
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"spec.model.name: a weight file of {folder} is missing or damaged: {error}") from None


def _open(path: Path) -> Any:
    path.open("rb").close()  # safetensors calls any file that it cannot open missing.
    return safe_open(path, "pt")


def _paths(folder: Path, remote: Collection[str] = ()) -> list[Path]:
    """The weight files that transformers would choose. A folder may also hold weights that are not the model's."""
    if (single := folder / "model.safetensors").exists() or single.name in remote:
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise UserError(f"spec.model.name: {folder} has neither {single.name} nor {index.name}")
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
