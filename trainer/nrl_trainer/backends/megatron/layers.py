"""The few layers that we give Megatron."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nrl_trainer.backends.attention import attend
from nrl_trainer.backends.megatron.families import head_size


class Rope(nn.Module):
    """The frequencies are those that transformers computes, so that every scaling it knows is right."""

    def __init__(self, config: Any, device: torch.device) -> None:
        super().__init__()
        if (kind := config.rope_parameters["rope_type"]) == "default":
            size = head_size(config)
            frequencies, self.scale = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
        else:
            frequencies, self.scale = ROPE_INIT_FUNCTIONS[kind](config)
        self._frequencies: Tensor = frequencies.to(device)  # Not a buffer, which would be rounded to bfloat16.

    def get_rotary_seq_len(self, *arguments: Any) -> int:
        return int(arguments[-1].max_seqlen_q)

    def forward(self, length: int, **_: object) -> Tensor:
        angles = torch.arange(length, device=self._frequencies.device)[:, None] * self._frequencies
        return angles.repeat(1, 2)[:, None, None]


class RmsNorm(nn.RMSNorm):
    """Megatron's own refuses sequence parallelism, without which it trains no experts under tensor parallelism."""

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__(hidden_size, eps)
        # Each rank sees only some tokens, and this has Megatron add up their gradients.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(nn.Module):
    """Megatron's own takes no packed samples, and Transformer Engine's takes them only in half precision."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: object, packed_seq_params: Any, **__: object
    ) -> Tensor:
        """Each is [token, head, dimension]."""
        query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
        return attend(query, key, value, packed_seq_params.cu_seqlens_q.diff().tolist())[0].transpose(0, 1).contiguous()
