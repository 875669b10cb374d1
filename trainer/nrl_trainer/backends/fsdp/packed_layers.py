"""Keeps packed samples apart in the layers of a transformers model that mix tokens: attention and recurrent layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface

from nrl_trainer.backends import ulysses
from nrl_trainer.backends.attention import attend
from nrl_trainer.backends.attention_segments import AttentionSegments
from nrl_trainer.backends.blockwise_attention import ScoreOptions
from nrl_trainer.backends.fsdp.recurrent_layers import RecurrentLayers
from nrl_trainer.models import architecture

_ATTENTION = "nrl_packed"  # The name under which transformers knows our attention.


class PackedLayers:
    """Switches a model between its own layers and ones that take packed samples."""

    def __init__(self, model: Any) -> None:
        self._config = architecture.decoder(model).config
        self._own_attention = self._config._attn_implementation
        recurrent_layers = architecture.recurrent_layers(model)
        self.has_recurrent_layers = bool(recurrent_layers)
        self._recurrent_layers = RecurrentLayers(recurrent_layers)

    def expect(self, lengths: list[int] | None) -> None:
        """Sets the lengths of the packed samples, or with None restores the model's own layers."""
        self._recurrent_layers.lengths = lengths
        self._config._attn_implementation_internal = self._own_attention if lengths is None else _ATTENTION


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: AttentionSegments | None = None,
    cp_group: ProcessGroup | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,  # The queries and keys have been rotated already.
    **options: Any,
) -> tuple[Tensor, None]:
    """Our attention, as transformers calls it: from [1, head, token, dimension] to [1, token, head, dimension]."""
    if segments is None:
        raise TypeError("its blocks do not pass the samples' boundaries on to their attention")
    for name, option in {"attention_mask": attention_mask, **options}.items():
        if isinstance(option, Tensor):
            raise TypeError(f"its attention takes {name}")
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    score_options = ScoreOptions(softcap, s_aux) if softcap or s_aux is not None else None
    if cp_group is None:
        output = attend(query, key, value, segments, scaling, window, score_options)
    else:
        output = _context_parallel_attention(query, key, value, segments, scaling, window, score_options, cp_group)
    return output.transpose(1, 2).contiguous(), None


def _configured_window(module: Any) -> int | None:
    """A layer's sliding window, for the families that put it only into the mask, which we do without."""
    window: int | None = getattr(module.config, "sliding_window", None)
    layer_types = getattr(module.config, "layer_types", None)
    return window if window and (not layer_types or layer_types[module.layer_idx] == "sliding_attention") else None


# It stays eager, so that every rank issues the same collectives in the same order.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: AttentionSegments,
    scale: float | None,
    window: int | None,
    score_options: ScoreOptions | None,
    cp_group: ProcessGroup,
) -> Tensor:
    query, key, value = (ulysses.gather_tokens(heads, cp_group) for heads in (query, key, value))
    if score_options and score_options.sinks is not None:
        local_sinks = score_options.sinks.chunk(cp_group.size())[cp_group.rank()]
        score_options = replace(score_options, sinks=local_sinks)
    return ulysses.gather_heads(attend(query, key, value, segments, scale, window, score_options), cp_group)


AttentionInterface.register(_ATTENTION, _packed_attention)
