"""The gated delta rule (Yang et al., 2024) over packed samples, each of which begins with an empty state.

On a GPU, flash-linear-attention (FLA) takes them all in one call. Without it they go one after the other.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from nrl_trainer.backends.attention_segments import AttentionSegments

_FLA_MODULE = "fla.ops.gated_delta_rule"


@cache
def uses_fla(device: torch.device) -> bool:
    """Whether FLA's kernels run on this device. They are then also the ones that transformers' layers call."""
    if device.type != "cuda" or not find_spec("fla"):
        return False
    # transformers passes over a broken installation in silence, and its own code would mix packed samples.
    import_module(_FLA_MODULE)
    return True


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decays: Tensor, strengths: Tensor, segments: AttentionSegments
) -> Tensor:
    """Returns the shape of `value`. The first three are [1, token, head, dimension], the next two [1, token, head]."""
    tensors = (query, key, value, log_decays, strengths)
    if uses_fla(query.device):
        kernel = import_module(_FLA_MODULE).chunk_gated_delta_rule
        output: Tensor = kernel(*tensors, use_qk_l2norm_in_kernel=True, cu_seqlens=segments.query_offsets.long())[0]
        return output
    # Only the models that need it pay for this import.
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    samples = zip(*(tensor.split(segments.lengths, dim=1) for tensor in tensors), strict=True)
    return torch.cat([torch_chunk_gated_delta_rule(*sample, use_qk_l2norm_in_kernel=True)[0] for sample in samples], 1)
