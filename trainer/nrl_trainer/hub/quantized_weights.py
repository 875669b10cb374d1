"""The quantized formats whose weights are read as bfloat16: block-wise FP8, and GPT-OSS's MXFP4.

transformers dequantizes only whole tensors, and none whose last block is partial, as one of DeepSeek's is. A rank needs
just its slice of each.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from nrl_api.errors import UserError
from nrl_api.schema.base import Json

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
Slices = tuple[slice, ...]
ReadStored = Callable[[str, Slices], "Tensor"]

CONFIG_KEY = "quantization_config"
_FP8_SCALES = "_scale_inv"
_DEEPSEEK_V4_SCALES = ".scale"  # In place of `.weight`.
_FP8_ACTIVATION_SCALES = (".activation_scale", ".input_scale")
_MXFP4_BLOCKS = "_blocks"
_MXFP4_SCALES = "_scales"
_MXFP4_BLOCK_SIZE = 32  # Two numbers share a byte.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit is the sign.


class QuantizedWeight(Protocol):
    """A weight that the files hold as several tensors."""

    @property
    def shape(self) -> Shape: ...

    @property
    def stored_names(self) -> tuple[str, ...]: ...

    def read(self, read_stored: ReadStored, slices: Slices) -> "Tensor":
        """Returns a part of the weight in float32. There is a slice for each axis, with its start and its stop."""


@dataclass(frozen=True)
class _BlockFp8Weight:
    """FP8 numbers, with a factor for each block of the last two axes."""

    name: str
    shape: Shape
    block_shape: Shape
    scales_name: str

    @property
    def stored_names(self) -> tuple[str, ...]:
        return (self.name, self.scales_name, *(self._layer + suffix for suffix in _FP8_ACTIVATION_SCALES))

    @property
    def scales_shape(self) -> Shape:
        blocks = (math.ceil(size / block) for size, block in zip(self.shape[-2:], self.block_shape, strict=False))
        return (*self.shape[:-2], *blocks)

    @property
    def _layer(self) -> str:
        return self.name.removesuffix(".weight")

    def read(self, read_stored: ReadStored, slices: Slices) -> "Tensor":
        import torch

        *leading, rows, columns = slices
        scales = read_stored(self.scales_name, (*leading, slice(None), slice(None)))
        if scales.dtype == torch.uint8:  # Each byte is a power of two.
            scales = scales.view(torch.float8_e8m0fnu)
        block_of_row = torch.arange(rows.start, rows.stop, device="cpu") // self.block_shape[0]
        block_of_column = torch.arange(columns.start, columns.stop, device="cpu") // self.block_shape[1]
        factors = scales.float().index_select(-2, block_of_row).index_select(-1, block_of_column)
        return factors.mul_(read_stored(self.name, slices).float())


@dataclass(frozen=True)
class _Mxfp4Weight:
    """Stacked experts as [expert, input, output]. The files have [expert, output, block of inputs, byte]."""

    name: str
    shape: Shape

    @property
    def stored_names(self) -> tuple[str, ...]:
        return (self.name + _MXFP4_BLOCKS, self.name + _MXFP4_SCALES)

    def read(self, read_stored: ReadStored, slices: Slices) -> "Tensor":
        import torch

        experts, inputs, outputs = slices
        blocks = slice(inputs.start // _MXFP4_BLOCK_SIZE, math.ceil(inputs.stop / _MXFP4_BLOCK_SIZE))
        packed = read_stored(self.name + _MXFP4_BLOCKS, (experts, outputs, blocks, slice(None)))
        scales = read_stored(self.name + _MXFP4_SCALES, (experts, outputs, blocks))
        magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32, device="cpu")
        codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)
        numbers = torch.cat([magnitudes, -magnitudes])[codes.int()]
        numbers *= scales.view(torch.float8_e8m0fnu).float()[..., None]
        skipped = blocks.start * _MXFP4_BLOCK_SIZE
        return numbers.flatten(-2)[..., inputs.start - skipped : inputs.stop - skipped].transpose(1, 2)


def settings_of(folder: Path) -> Json | None:
    """Returns the `quantization_config` of the model in `folder`. A multimodal one may keep it in its `text_config`."""
    config_file = folder / "config.json"
    document = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    return document.get(CONFIG_KEY) or (document.get("text_config") or {}).get(CONFIG_KEY)


def require_supported(settings: Json) -> None:
    """Raises `UserError` unless weights that are quantized in this way can be read."""
    method = settings.get("quant_method", "an unnamed method")
    if method == "mxfp4" or (method == "fp8" and len(settings.get("weight_block_size") or ()) == 2):
        return
    description = "fp8 without blocks" if method == "fp8" else method
    raise UserError(
        f"spec.model.name: its weights are quantized with {description}, and only block-wise fp8 and mxfp4 can be "
        "trained; name the unquantized model"
    )


def find(settings: Json, stored_shapes: Mapping[str, Shape]) -> dict[str, QuantizedWeight]:
    """Returns the quantized weights among a model's tensors, by the names that they have in an unquantized model."""
    require_supported(settings)
    method = settings["quant_method"]
    weights: dict[str, QuantizedWeight] = {}
    for stored_name in stored_shapes:
        if method == "fp8" and (name := _weight_scaled_by(stored_name, stored_shapes)):
            weights[name] = _block_fp8_weight(name, stored_name, stored_shapes, tuple(settings["weight_block_size"]))
        elif method == "mxfp4" and stored_name.endswith(_MXFP4_BLOCKS):
            name = stored_name.removesuffix(_MXFP4_BLOCKS)
            weights[name] = _mxfp4_weight(name, stored_shapes)
    if not weights:
        suffix = _FP8_SCALES if method == "fp8" else _MXFP4_BLOCKS
        raise UserError(
            f"spec.model.name: its config.json says {method}, but no tensor's name ends with {suffix}; name the "
            f"unquantized model, or if this is one, remove its {CONFIG_KEY}"
        )
    return weights


def _weight_scaled_by(name: str, stored_shapes: Mapping[str, Shape]) -> str | None:
    """Returns the FP8 weight whose scales have this name, or None if it is another tensor's."""
    if name.endswith(_FP8_SCALES):
        return name.removesuffix(_FP8_SCALES)
    weight_name = f"{name.removesuffix(_DEEPSEEK_V4_SCALES)}.weight"
    return weight_name if name.endswith(_DEEPSEEK_V4_SCALES) and weight_name in stored_shapes else None


def _block_fp8_weight(
    name: str, scales_name: str, stored_shapes: Mapping[str, Shape], block_shape: Shape
) -> _BlockFp8Weight:
    weight = _BlockFp8Weight(name, stored_shapes.get(name, ()), block_shape, scales_name)
    if len(weight.shape) < 2 or stored_shapes[scales_name] != weight.scales_shape:
        raise _mismatch(name, f"fp8 in blocks of {list(block_shape)}")
    return weight


def _mxfp4_weight(name: str, stored_shapes: Mapping[str, Shape]) -> _Mxfp4Weight:
    scales_shape = stored_shapes.get(name + _MXFP4_SCALES, ())
    if len(scales_shape) != 3 or stored_shapes[name + _MXFP4_BLOCKS] != (*scales_shape, _MXFP4_BLOCK_SIZE // 2):
        raise _mismatch(name, "mxfp4")
    experts, outputs, blocks = scales_shape
    return _Mxfp4Weight(name, (experts, blocks * _MXFP4_BLOCK_SIZE, outputs))


def _mismatch(name: str, description: str) -> UserError:
    return UserError(
        f"spec.model.name: {name} and its scales do not have the shapes of {description}, which its config.json "
        "names; name the unquantized model"
    )
