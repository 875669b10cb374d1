"""Runs a transformers model's recurrent layers on packed samples, so that no state passes from one to the next."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nrl_trainer.backends import delta_rule
from nrl_trainer.devices import upload

# In these, tokens meet only in the convolution, and in a delta rule that is given the samples' boundaries.
_DELTA_NETS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_SHORT_CONVOLUTIONS = ("Lfm2ShortConv", "Lfm2MoeShortConv")


class RecurrentLayers:
    """Replaces the layers' forward passes. A layer takes the samples one by one, or on a GPU at once if it can."""

    def __init__(self, layers: list[Any]) -> None:
        # Not every block hands keyword arguments on to its recurrent layer, so the lengths are kept here. They must
        # hold until the backward pass has ended, since it may compute a block again. With None, nothing is packed.
        self.lengths: list[int] | None = None
        for layer in layers:
            layer.forward = partial(self._forward, layer, layer.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # It would be compiled anew for each list of lengths.
    def _forward(
        self, layer: nn.Module, own_forward: Callable[..., Any], hidden_states: Tensor, *arguments: Any, **options: Any
    ) -> Any:
        if self.lengths is None:
            return own_forward(hidden_states, *arguments, **options)
        samples = hidden_states.split(self.lengths, dim=1)
        if not _takes_all_samples(layer, hidden_states.device):
            return torch.cat([own_forward(sample, *arguments, **options) for sample in samples], dim=1)

        # Zeros follow each sample, so the convolution finds before the next what it finds before the first.
        (convolution,) = (child for child in layer.children() if isinstance(child, nn.Conv1d))
        zeros = hidden_states.new_zeros(1, convolution.kernel_size[0] - 1, hidden_states.shape[2])
        spaced = torch.cat([piece for sample in samples for piece in (sample, zeros)], dim=1)
        piece_lengths = [length for sample in samples for length in (sample.shape[1], zeros.shape[1])]
        if type(layer).__name__ in _DELTA_NETS:
            offsets = list(accumulate(piece_lengths, initial=0))[::2]
            options["cu_seq_lens_q"] = upload(torch.tensor(offsets), hidden_states.device)
        pieces = own_forward(spaced, *arguments, **options).split(piece_lengths, dim=1)
        return torch.cat(pieces[::2], dim=1)


def _takes_all_samples(layer: nn.Module, device: torch.device) -> bool:
    kind = type(layer).__name__
    # A bias would turn the zeros between the samples into something else.
    if any(name.endswith(".bias") for name, _ in layer.named_parameters()):
        return False
    return delta_rule.uses_fla(device) if kind in _DELTA_NETS else kind in _SHORT_CONVOLUTIONS and device.type == "cuda"
