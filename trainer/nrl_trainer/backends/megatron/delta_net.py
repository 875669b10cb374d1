"""A gated delta net (Yang et al., 2024) on Megatron's parallel linear layers.

Megatron's own needs flash-linear-attention, and takes packed samples only with its GPU kernels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, silu, softplus

from nrl_trainer.backends.delta_rule import gated_delta_rule
from nrl_trainer.backends.megatron import layers
from nrl_trainer.models.megatron.description import DeltaNet


class GatedDeltaNet(nn.Module):
    """Each rank computes some key heads with their value heads. No state passes from one sample to the next.

    For each key head, `linear_in` gives the query, the key, the values, their output gates, their write strengths and
    their time steps. `convolution` has the channels of the first three, in the same order.
    """

    def __init__(self, *, config: Any, sizes: DeltaNet, **_: object) -> None:
        super().__init__()
        self._sizes = sizes
        self._key_heads = sizes.key_heads // config.tensor_model_parallel_size
        values_width = sizes.values_per_key * sizes.value_size
        self._qkv_widths = [sizes.key_size, sizes.key_size, values_width]
        self._input_widths = [sum(self._qkv_widths), values_width, sizes.values_per_key, sizes.values_per_key]
        input_width = sizes.key_heads * sum(self._input_widths)
        self.linear_in = layers.column_parallel_linear(config, config.hidden_size, input_width)
        self.convolution = layers.split_parameter(self._key_heads * sum(self._qkv_widths), sizes.kernel_size)
        self.log_decay_rate = layers.split_parameter(self._key_heads * sizes.values_per_key)
        self.time_step_bias = layers.split_parameter(self._key_heads * sizes.values_per_key)
        self.output_norm = layers.RmsNorm(config, sizes.value_size, config.layernorm_epsilon)
        self.linear_out = layers.row_parallel_linear(config, sizes.key_heads * values_width, config.hidden_size)

    def forward(self, hidden: Tensor, *, packed_seq_params: layers.PackingParams, **_: object) -> Any:
        """Takes [token, 1, width], and returns the same with no bias."""
        segments = packed_seq_params.segments
        assert segments.key_rows is None, "a recurrent layer cannot share a prefix"
        projected, _bias = self.linear_in(hidden)
        by_key_head = projected.view(len(projected), self._key_heads, -1)
        qkv, gates, strengths, time_steps = (part.flatten(1) for part in by_key_head.split(self._input_widths, dim=-1))
        log_decays = -self.log_decay_rate.float().exp() * softplus(time_steps.float() + self.time_step_bias)
        convolved = torch.cat([self._convolve(sample) for sample in qkv.split(segments.lengths)])
        query, key, values = convolved.view(1, len(qkv), self._key_heads, -1).split(self._qkv_widths, dim=-1)
        outputs = gated_delta_rule(
            query.repeat_interleave(self._sizes.values_per_key, dim=2),
            key.repeat_interleave(self._sizes.values_per_key, dim=2),
            values.reshape(1, len(qkv), -1, self._sizes.value_size),
            log_decays[None],
            strengths.sigmoid()[None],
            segments,
        )
        gated = self.output_norm(outputs[0]).flatten(1) * silu(gates.float())
        return self.linear_out(gated.to(hidden.dtype)[:, None])

    def _convolve(self, sample: Tensor) -> Tensor:
        """Applies the causal convolution to one sample's [token, channel]."""
        channels = pad(sample.T, (self._sizes.kernel_size - 1, 0))
        return silu(conv1d(channels[None], self.convolution[:, None], groups=len(channels)))[0].T
