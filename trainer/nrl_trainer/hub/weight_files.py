"""Reads a model's safetensors files, as the hub lays them out: their headers, or slices of their tensors.

A quantized model looks like an unquantized one from here on: it has plain names and shapes, and values in bfloat16.
"""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open

from nrl_api.errors import UserError
from nrl_api.schema.base import Json
from nrl_trainer.hub import quantized_weights
from nrl_trainer.hub.quantized_weights import QuantizedWeight, Slices

Shape = tuple[int, ...]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_ROWS_AT_ONCE = 1024
_NUMBERS_AT_ONCE = 2**22
_REQUESTS_AT_ONCE = 8


class RemoteHeader(Protocol):
    """The header of a weight file that has not been downloaded."""

    def shapes(self) -> dict[str, Shape]: ...


class WeightHeaders:
    """The names and shapes of the tensors in a model's weight files."""

    def __init__(self, stored: dict[str, Shape], quantization: Json | None) -> None:
        self._quantized = quantized_weights.find(quantization, stored) if quantization else {}
        hidden = {name for weight in self._quantized.values() for name in weight.stored_names}
        self._shapes = {name: shape for name, shape in stored.items() if name not in hidden}
        self._shapes |= {name: weight.shape for name, weight in self._quantized.items()}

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

    def __init__(self, file_by_tensor: dict[str, Any], quantization: Json | None) -> None:
        self._file_by_tensor = file_by_tensor
        super().__init__({name: tuple(self._lazy_tensor(name).get_shape()) for name in file_by_tensor}, quantization)
        if quantization:
            self._require_scales_for_fp8()

    def read(self, name: str, slices: Slices) -> Any:
        """Returns a part of a weight, given a slice for each axis."""
        if name in self._quantized:
            return self._dequantize(self._quantized[name], slices)
        return self._read_stored(name, slices)

    def read_whole(self, name: str) -> Any:
        return self.read(name, (slice(None),) * len(self._shapes[name]))

    def dtype(self, name: str) -> Any:
        return self.read(name, (slice(0, 1),) * len(self._shapes[name])).dtype

    def equal(self, name: str, other: str) -> bool:
        """Whether two tensors are equal. It compares a few rows at a time, to bound the memory."""
        if not super().equal(name, other):
            return False
        height, *other_axes = self._shapes[name]
        chunks = (
            (slice(start, min(start + _ROWS_AT_ONCE, height)), *map(slice, other_axes))
            for start in range(0, height, _ROWS_AT_ONCE)
        )
        return all(self.read(name, chunk).equal(self.read(other, chunk)) for chunk in chunks)

    def _dequantize(self, weight: QuantizedWeight, slices: Slices) -> Any:
        """Works through a few rows at a time, since that takes several times the memory of the result."""
        import torch

        bounded = [slice(*part.indices(size)) for part, size in zip(slices, weight.shape, strict=True)]
        result = torch.empty([part.stop - part.start for part in bounded], dtype=torch.bfloat16, device="cpu")
        if not result.numel():
            return result
        first_row = bounded[0].start
        for chunk in result.split(max(1, _NUMBERS_AT_ONCE // result[0].numel())):
            chunk.copy_(weight.read(self._read_stored, (slice(first_row, first_row + len(chunk)), *bounded[1:])))
            first_row += len(chunk)
        return result

    def _require_scales_for_fp8(self) -> None:
        """Raises if FP8 numbers would be taken without their scales, or other numbers would be scaled."""
        for name in self._shapes.keys() & self._file_by_tensor.keys():
            dtype = self._lazy_tensor(name).get_dtype()
            if dtype.startswith("F8_") != (name in self._quantized):
                scales = "has scales" if name in self._quantized else "has no scales"
                raise UserError(f"spec.model.name: {name} is of the type {dtype}, but {scales}; name an intact model")

    def _read_stored(self, name: str, slices: Slices) -> Any:
        return self._lazy_tensor(name)[slices]

    def _lazy_tensor(self, name: str) -> Any:
        return self._file_by_tensor[name].get_slice(name)


@contextmanager
def opened(folder: Path) -> Iterator[WeightFileReader]:
    """Opens the weight files in `folder`."""
    with ExitStack() as stack:
        with _reading(folder):
            files = [stack.enter_context(_open(path)) for path in _paths(folder)]
        file_by_tensor = {name: file for file in files for name in file.keys()}  # noqa: SIM118 - not a dict
        yield WeightFileReader(file_by_tensor, quantized_weights.settings_of(folder))


def headers(folder: Path, remote: Mapping[str, RemoteHeader] | None = None) -> WeightHeaders:
    """Reads only the files' headers. `remote` has the model's files that the folder lacks, by their names."""
    return WeightHeaders(stored_shapes(folder, remote), quantized_weights.settings_of(folder))


def stored_shapes(folder: Path, remote: Mapping[str, RemoteHeader] | None = None) -> dict[str, Shape]:
    """Returns the tensors as the headers have them, however they are quantized. Raises unless the files are intact."""
    remote = remote or {}

    def shapes_in(path: Path) -> dict[str, Shape]:
        if path.name in remote:
            return remote[path.name].shapes()
        with _open(path) as file:
            return WeightFileReader(dict.fromkeys(file.keys(), file), None).shapes()

    with _reading(folder), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        shapes_by_file = pool.map(shapes_in, _paths(folder, remote))
        return {name: shape for shapes in shapes_by_file for name, shape in shapes.items()}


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
