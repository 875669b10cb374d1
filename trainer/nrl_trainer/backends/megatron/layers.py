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


class PackingParams(PackedSeqParams):  # type: ignore[misc]
    """Megatron's description of a packed micro-batch, with what our rotary embedding and attention need besides."""

    def __init__(self, packed: PackedBatch, shares_prompts: bool, device: torch.device) -> None:
        self.segments = AttentionSegments.of(packed.lengths, packed.prefixes if shares_prompts else None, device)
        self.positions = upload(packed.positions, device)
        self.routes: Tensor | None = None  # For router replay, those of this context-parallel rank's tokens.
        cu_seqlens = self.segments.query_offsets
        max_seqlen = max(packed.lengths)
        # The offsets are those of queries and keys, without and with padding. The lengths are of queries and keys.
        super().__init__("thd", cu_seqlens, cu_seqlens, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)


class RotaryEmbedding(nn.Module):
    """Rotary embeddings with the frequencies that transformers computes, so that every scaling it knows is right."""

    def __init__(self, config: Any, device: torch.device) -> None:
        super().__init__()
        rope_type = config.rope_parameters["rope_type"]
        if rope_type == "default":
            size = head_size(config)
            frequencies = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, size, 2) / size)
            self.scale = 1.0
        else:
            frequencies, self.scale = ROPE_INIT_FUNCTIONS[rope_type](config)
        self._frequencies: Tensor = frequencies.to(device)  # Not a buffer, which would be rounded to bfloat16.

    def get_rotary_seq_len(self, *arguments: Any) -> Tensor:
        """Returns the positions in place of a length, since Megatron only hands the result to `forward`."""
        packing: PackingParams = arguments[-1]
        return packing.positions

    def forward(self, positions: Tensor, **_: object) -> Tensor:
        """Returns each token's angles as [token, 1, 1, dimension].

        By their number, Megatron tells that they are for each token and not for each position.
        """
        angles = positions[:, None] * self._frequencies
        return angles.repeat(1, 2)[:, None, None]


class RmsNorm(nn.RMSNorm):
    """An RMS norm that allows sequence parallelism.

    Megatron's own refuses it, and without it Megatron trains no experts under tensor parallelism.
    """

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__(hidden_size, eps)
        # Each rank sees only some tokens, and this has Megatron add up their gradients.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(nn.Module):
    """Our attention as a Megatron layer.

    Megatron's own takes no packed samples, and Transformer Engine's only in half precision, with no shared prefixes.
    """

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: object, packed_seq_params: PackingParams, **__: object
    ) -> Tensor:
        return _attend(query, key, value, packed_seq_params)


def with_shared_prompts(fused: type[nn.Module]) -> type[nn.Module]:
    """Returns Transformer Engine's attention, which falls back to ours for a micro-batch that shares prompts."""

    class Attention(fused):  # type: ignore[valid-type,misc]
        def forward(
            self,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            *arguments: object,
            packed_seq_params: PackingParams,
            **options: object,
        ) -> Any:
            if packed_seq_params.segments.key_rows is not None:
                return _attend(query, key, value, packed_seq_params)
            return super().forward(query, key, value, *arguments, packed_seq_params=packed_seq_params, **options)

    return Attention


def _attend(query: Tensor, key: Tensor, value: Tensor, packing: PackingParams) -> Tensor:
    """Calls our attention on tensors that are [token, head, dimension]."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return attend(query, key, value, packing.segments)[0].transpose(0, 1).contiguous()
