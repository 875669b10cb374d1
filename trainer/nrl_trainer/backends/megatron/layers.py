"""The few layers that we give Megatron."""

from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nrl_trainer.backends.attention import AttentionSegments, attend
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.devices import upload
from nrl_trainer.models.dimensions import head_size


class Packing(PackedSeqParams):  # type: ignore[misc]
    """Megatron passes it to the two layers below, which need more of a pack than it does."""

    def __init__(self, whole: PackedBatch, shares_prompts: bool, device: torch.device) -> None:
        self.segments = AttentionSegments.of(whole.lengths, whole.stems if shares_prompts else None, device)
        self.positions = upload(whole.positions, device)
        ends = self.segments.query_offsets
        longest = max(whole.lengths)
        super().__init__("thd", ends, ends, ends, ends, longest, longest)


class Rope(nn.Module):
    """The frequencies are those that transformers computes, so that every scaling it knows is right."""

    def __init__(self, config: Any, device: torch.device) -> None:
        super().__init__()
        if (kind := config.rope_parameters["rope_type"]) == "default":
            size = head_size(config)
            frequencies = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, size, 2) / size)
            self.scale = 1.0
        else:
            frequencies, self.scale = ROPE_INIT_FUNCTIONS[kind](config)
        self._frequencies: Tensor = frequencies.to(device)  # Not a buffer, which would be rounded to bfloat16.

    def get_rotary_seq_len(self, *arguments: Any) -> Tensor:
        """Megatron only hands the result to `forward`."""
        packing: Packing = arguments[-1]
        return packing.positions

    def forward(self, positions: Tensor, **_: object) -> Tensor:
        """For each token of the pack, which Megatron tells by their number from angles for each position."""
        angles = positions[:, None] * self._frequencies
        return angles.repeat(1, 2)[:, None, None]


class RmsNorm(nn.RMSNorm):
    """Megatron's own refuses sequence parallelism, without which it trains no experts under tensor parallelism."""

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__(hidden_size, eps)
        # Each rank sees only some tokens, and this has Megatron add up their gradients.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(nn.Module):
    """Megatron's own takes no packed samples, and Transformer Engine's only in half precision, with no stems."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: object, packed_seq_params: Packing, **__: object
    ) -> Tensor:
        return _attend(query, key, value, packed_seq_params)


def with_shared_prompts(fused: type[nn.Module]) -> type[nn.Module]:
    """Returns Transformer Engine's attention, which gives way to ours for a micro-batch that shares prompts."""

    class Attention(fused):  # type: ignore[valid-type,misc]
        def forward(
            self, query: Tensor, key: Tensor, value: Tensor, *rest: object, packed_seq_params: Packing, **more: object
        ) -> Any:
            if packed_seq_params.segments.key_rows is not None:
                return _attend(query, key, value, packed_seq_params)
            return super().forward(query, key, value, *rest, packed_seq_params=packed_seq_params, **more)

    return Attention


def _attend(query: Tensor, key: Tensor, value: Tensor, packing: Packing) -> Tensor:
    """Each tensor is [token, head, dimension]."""
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    return attend(query, key, value, packing.segments)[0].transpose(0, 1).contiguous()
