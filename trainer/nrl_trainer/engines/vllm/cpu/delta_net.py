"""A PyTorch version of vLLM's CPU kernels for a gated delta net, the linear attention of Qwen3.5 and Qwen3-Next.

Each request has a slot in two caches: the last inputs of the convolution, and the recurrent state.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NORM_EPSILON = 1e-6


def gated_delta_net(mixed_qkv: Tensor, write_logits: Tensor, decay_logits: Tensor, output: Tensor, name: Any) -> None:
    """Computes a layer's new tokens into `output`, and updates its caches. The tensors are [token, …]."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:  # vLLM is only measuring memory.
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    metadata = context.attn_metadata[layer.prefix]
    conv_cache, state_cache = layer.kv_cache
    if not is_conv_state_dim_first():
        conv_cache = conv_cache.mT
    starts = metadata.non_spec_query_start_loc.long()
    new_tokens = starts.diff()
    slots = metadata.non_spec_state_indices_tensor.long()
    if metadata.has_initial_state is not None:
        fresh_slots = slots[: len(metadata.has_initial_state)][~metadata.has_initial_state]
        conv_cache[fresh_slots] = 0
        state_cache[fresh_slots] = 0

    decays = (-layer.A_log.float().exp() * functional.softplus(decay_logits.float() + layer.dt_bias)).exp()
    write_strengths = write_logits.float().sigmoid()
    for count in new_tokens[new_tokens > 0].unique().tolist():
        (requests,) = torch.where(new_tokens == count)
        tokens = starts[requests, None] + torch.arange(count)  # [request, new token]
        batch_slots = slots[requests]
        conv_inputs = torch.cat([conv_cache[batch_slots], mixed_qkv[tokens].mT], dim=-1)
        conv_cache[batch_slots] = conv_inputs[..., count:]
        query, key, value = _convolved_heads(layer, conv_inputs)
        state = state_cache[batch_slots].float()
        output[tokens] = _delta_rule(query, key, value, decays[tokens], write_strengths[tokens], state).to(output.dtype)
        state_cache[batch_slots] = state.to(state_cache.dtype)


def _convolved_heads(layer: Any, conv_inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values, each as [request, token, value head, dimension]."""
    channels = conv_inputs.shape[1]
    convolved = functional.conv1d(conv_inputs, layer.conv1d.weight, layer.conv1d.bias, groups=channels)
    key_width = layer.key_dim // layer.tp_size
    query, key, value = (
        functional.silu(convolved).mT.float().split([key_width, key_width, channels - 2 * key_width], -1)
    )

    def normalized(flat_heads: Tensor) -> Tensor:
        heads: Tensor = flat_heads.unflatten(-1, (-1, layer.head_k_dim))
        heads = heads * (heads.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
        return heads.repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=2)

    return normalized(query) * layer.head_k_dim**-0.5, normalized(key), value.unflatten(-1, (-1, layer.head_v_dim))


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decays: Tensor, write_strengths: Tensor, state: Tensor
) -> Tensor:
    """Runs the recurrence over the tokens. It changes `state`, which is [request, head, value, key], in place."""
    outputs = []
    for token in range(query.shape[1]):
        state *= decays[:, token, :, None, None]
        error = value[:, token, :, :, None] - state @ key[:, token, :, :, None]
        state += write_strengths[:, token, :, None, None] * error * key[:, token, :, None, :]
        outputs.append((state @ query[:, token, :, :, None])[..., 0])
    return torch.stack(outputs, dim=1)
