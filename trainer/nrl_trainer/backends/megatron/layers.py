"""The small layers that we give Megatron."""

from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import get_backend
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nrl_trainer.backends.attention import attend
from nrl_trainer.backends.attention_segments import AttentionSegments
from nrl_trainer.backends.blockwise_attention import ScoreOptions
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.devices import upload
from nrl_trainer.models.dimensions import head_size

# Gives the classes of Transformer Engine's layers if that is installed, and otherwise those of Megatron's own.
PROVIDER = get_backend("transformer_engine" if HAVE_TE else "local")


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

    def __init__(self, config: Any, rotary_share: float, device: torch.device) -> None:
        super().__init__()
        rope_type = config.rope_parameters["rope_type"]
        if rope_type == "default":
            size = int(head_size(config) * rotary_share)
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
        sum_gradient_over_tp(self.weight)


class ZeroCenteredRmsNorm(RmsNorm):
    """An RMS norm that multiplies by one plus its weight. That sum needs float32."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


class ReplicatedLinear(nn.Module):
    """A linear layer that every tensor-parallel rank has whole, and applies to its own tokens."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(output_size, input_size))
        sum_gradient_over_tp(self.weight)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        """Returns the output and no bias, as Megatron's linear layers do."""
        return nn.functional.linear(hidden, self.weight), None


class GatedSharedExpert(SharedExpertMLP):  # type: ignore[misc]
    """A shared expert whose gate is a layer, which LoRA can adapt. Megatron's own gate is a bare parameter."""

    def __init__(self, *, config: Any, gate: bool, **options: Any) -> None:
        del gate
        super().__init__(config=config, gate=False, **options)
        self.gate = ReplicatedLinear(config.hidden_size, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, _ = self.gate(hidden)
        output: Tensor = super().forward(hidden) * gate.sigmoid()
        return output


class PackedAttention(nn.Module):
    """Our attention as a Megatron layer.

    Megatron's own takes no packed samples, and Transformer Engine's only in half precision, with no shared prefixes.
    """

    def __init__(self, *, config: Any, layer_number: int, has_sinks: bool, **_: object) -> None:
        super().__init__()
        self._window = _window(config, layer_number)
        local_heads = config.num_attention_heads // config.tensor_model_parallel_size
        self.sinks = split_parameter(local_heads) if has_sinks else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: object, packed_seq_params: PackingParams, **__: object
    ) -> Tensor:
        score_options = None if self.sinks is None else ScoreOptions(sinks=self.sinks)
        return attend_packed(query, key, value, packed_seq_params, window=self._window, score_options=score_options)


def with_shared_prompts(fused: type[nn.Module]) -> type[nn.Module]:
    """Returns Transformer Engine's attention, which falls back to ours for a micro-batch that shares prompts."""

    class Attention(fused):  # type: ignore[valid-type,misc]
        def __init__(self, *, config: Any, layer_number: int, **options: object) -> None:
            super().__init__(config=config, layer_number=layer_number, **options)
            self._fallback_window = _window(config, layer_number)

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
                return attend_packed(query, key, value, packed_seq_params, window=self._fallback_window)
            return super().forward(query, key, value, *arguments, packed_seq_params=packed_seq_params, **options)

    return Attention


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: PackingParams,
    *,
    scale: float | None = None,
    window: int | None = None,
    score_options: ScoreOptions | None = None,
) -> Tensor:
    """Calls our attention on tensors that are [token, head, dimension]."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return attend(query, key, value, packing.segments, scale, window, score_options)[0].transpose(0, 1).contiguous()


def column_parallel_linear(config: Any, input_size: int, output_size: int) -> Any:
    """A linear layer that takes this rank's tokens, and gives this rank's outputs of all tokens."""
    return PROVIDER.column_parallel_linear()(input_size, output_size, gather_output=False, **_linear_options(config))


def row_parallel_linear(config: Any, input_size: int, output_size: int) -> Any:
    """A linear layer that takes this rank's inputs of all tokens, and gives this rank's tokens."""
    return PROVIDER.row_parallel_linear()(input_size, output_size, input_is_parallel=True, **_linear_options(config))


def split_parameter(*local_shape: int) -> nn.Parameter:
    """A parameter of which each tensor-parallel rank has another part, so that all count in the gradient's norm."""
    parameter = nn.Parameter(torch.empty(local_shape))
    set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
    return parameter


def sum_gradient_over_tp(parameter: Tensor) -> None:
    """Has Megatron add up the gradients of a parameter that each rank applies to only some tokens or heads."""
    parameter.sequence_parallel = True  # type: ignore[attr-defined]


def _linear_options(config: Any) -> dict[str, object]:
    return {
        "config": config,
        "init_method": config.init_method,
        "bias": False,
        "skip_bias_add": False,
        "is_expert": False,
    }


def _window(config: Any, layer_number: int) -> int | None:
    """The layer's sliding window, with the token itself, which Megatron's setting leaves out."""
    if not is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number):
        return None
    return int(config.window_size[0]) + 1
