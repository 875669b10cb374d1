"""Multi-head latent attention on Megatron's parallel linear layers.

Megatron's own computes its rotary embedding itself, and so cannot continue the positions of a shared prefix.
"""

from typing import Any

import torch
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from nrl_trainer.backends.megatron import layers
from nrl_trainer.models.megatron.description import LatentAttention


class LatentSelfAttention(nn.Module):
    """Each rank compresses its own tokens, and then expands all tokens into its own heads."""

    def __init__(self, *, config: Any, sizes: LatentAttention, rope_scale: float, **_: object) -> None:
        super().__init__()
        self._config = config
        self._sizes = sizes
        self._rope_scale = rope_scale
        heads = config.num_attention_heads
        query_width = heads * (sizes.unrotated_size + sizes.rotated_size)
        if sizes.query_rank:
            self.linear_q_down = layers.ReplicatedLinear(config.hidden_size, sizes.query_rank)
            self.q_norm = layers.RmsNorm(config, sizes.query_rank, sizes.norm_eps)
            self.linear_q_up = layers.column_parallel_linear(config, sizes.query_rank, query_width)
        else:
            self.linear_q = layers.column_parallel_linear(config, config.hidden_size, query_width)
        self.linear_kv_down = layers.ReplicatedLinear(config.hidden_size, sizes.kv_rank + sizes.rotated_size)
        self.kv_norm = layers.RmsNorm(config, sizes.kv_rank, sizes.norm_eps)
        kv_width = heads * (sizes.unrotated_size + sizes.value_size)
        self.linear_kv_up = layers.column_parallel_linear(config, sizes.kv_rank, kv_width)
        self.linear_proj = layers.row_parallel_linear(config, heads * sizes.value_size, config.hidden_size)

    def forward(
        self, hidden: Tensor, *, rotary_pos_emb: Tensor, packed_seq_params: layers.PackingParams, **_: object
    ) -> Any:
        """Takes [token, 1, width], and returns the same with no bias."""
        query = self._queries(hidden, rotary_pos_emb)
        key, value = self._keys_and_values(hidden, rotary_pos_emb)
        scale = self._sizes.softmax_scale
        output = layers.attend_packed(query[:, 0], key[:, 0], value[:, 0], packed_seq_params, scale=scale)
        return self.linear_proj(output.flatten(1)[:, None])

    def _queries(self, hidden: Tensor, angles: Tensor) -> Tensor:
        """Returns [token, 1, head, dimension]."""
        if self._sizes.query_rank:
            latent, _ = self.linear_q_down(hidden)
            queries, _ = self.linear_q_up(self.q_norm(latent))
        else:
            queries, _ = self.linear_q(hidden)
        parts = [self._sizes.unrotated_size, self._sizes.rotated_size]
        unrotated, to_rotate = queries.unflatten(-1, (-1, sum(parts))).split(parts, dim=-1)
        return torch.cat([unrotated, self._rotated(to_rotate, angles)], dim=-1)

    def _keys_and_values(self, hidden: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each as [token, 1, head, dimension]. The rotated part of a key is the same for all heads."""
        compressed, _ = self.linear_kv_down(hidden)
        latent, to_rotate = compressed.split([self._sizes.kv_rank, self._sizes.rotated_size], dim=-1)
        expanded, _ = self.linear_kv_up(self.kv_norm(latent))
        parts = [self._sizes.unrotated_size, self._sizes.value_size]
        unrotated, values = expanded.unflatten(-1, (-1, sum(parts))).split(parts, dim=-1)
        to_rotate = gather_from_sequence_parallel_region(to_rotate.contiguous())
        rotated = self._rotated(to_rotate[:, :, None], angles).expand(-1, -1, unrotated.shape[2], -1)
        return torch.cat([unrotated, rotated], dim=-1), values

    def _rotated(self, heads: Tensor, angles: Tensor) -> Tensor:
        rotated: Tensor = apply_rotary_pos_emb(
            heads, angles, self._config, mscale=self._rope_scale, mla_rotary_interleaved=self._sizes.interleaved_rope
        )
        return rotated
