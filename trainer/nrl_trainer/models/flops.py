"""Counts the FLOPs that a model's passes need, and knows the most that a GPU can do. Their ratio is the MFU.

Only matrix products count, at two FLOPs for each multiply-add. Padding, recomputation, a vision tower and the
state updates of a recurrent layer do not.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch

from nrl_api.spec.training import Lora
from nrl_trainer.models import lora as lora_targets
from nrl_trainer.models.dimensions import attention_shapes, experts_per_token
from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.samples import Sample

# The makers' dense TFLOP/s, in bfloat16 and in float32. Torch does not use TF32 unless it is told to.
# The first entry whose words are all in a GPU's name is that GPU's.
_PEAK_TFLOPS: dict[str, tuple[float | None, float]] = {
    "GB200": (2500, 80),
    "B200": (2250, 75),
    "GH200": (989, 67),
    "H200 NVL": (835, 60),
    "H200": (989, 67),
    "H100 NVL": (835, 60),
    "H100 PCIE": (756, 51),
    "H100": (989, 67),
    "H800 NVL": (835, 60),
    "H800 PCIE": (756, 51),
    "H800": (989, 67),
    "H20": (148, 44),
    "A100": (312, 19.5),
    "A800": (312, 19.5),
    "A40": (149.7, 37.4),
    "A30": (165, 10.3),
    "A10G": (70, 35),
    "A10": (125, 31.2),
    "L40S": (362, 91.6),
    "L40": (181, 90.5),
    "L4": (121, 30.3),
    "T4": (None, 8.1),
}


def peak_flops(gpu_name: str, precision: str) -> float | None:
    """The FLOP/s of the GPU that CUDA calls `gpu_name`. None for one that is unknown, or is a MIG slice."""
    words = set(re.findall(r"[A-Z\d]+", gpu_name.upper()))
    if "MIG" in words:
        return None
    for model, (bfloat16, float32) in _PEAK_TFLOPS.items():
        if words.issuperset(model.split()):
            tflops = bfloat16 if precision == "bfloat16" else float32
            return tflops and tflops * 1e12
    return None


class _ForwardFlops(NamedTuple):
    """The FLOPs of a forward pass, by what they multiply."""

    weights: int
    adapters: int
    attention: int


@dataclass(frozen=True)
class ModelFlops:
    """What a model computes for each token."""

    layer_weights: int  # The weights in all layers that multiply one token. Only the experts that it goes to count.
    output_weights: int
    adapter_weights: int  # If there are any, the other weights are frozen.
    # For each window, the width of the queries and the values of all layers that have it. None is full attention.
    attention_widths: dict[int | None, int]

    @classmethod
    def of(cls, config: Any, *, lora: Lora | None = None, is_critic: bool = False) -> "ModelFlops":
        """Counts on a meta model of the transformers config, since families name their sizes at will."""
        model = build_meta_model(config)
        text_config = config.get_text_config()
        output_layer = model.get_output_embeddings().weight
        linears = lora_targets.adaptable_layers(model)
        adapted = lora_targets.target_names(lora, linears) if lora else []
        adapted_widths = sum(sum(linears[name].weight.shape) for name in adapted)
        attention_widths = Counter[int | None]()
        for shape in attention_shapes(text_config):
            attention_widths[shape.window] += shape.width
        return cls(
            layer_weights=_active_weights(model, text_config),
            output_weights=output_layer.shape[1] if is_critic else output_layer.numel(),
            adapter_weights=lora.rank * adapted_widths if lora else 0,
            attention_widths=dict(attention_widths),
        )

    def forward(self, micro_batch: Sequence[Sample], *, shares_prompts: bool) -> float:
        """The FLOPs of a forward pass."""
        return float(sum(self._forward_flops(micro_batch, shares_prompts)))

    def forward_and_backward(self, micro_batch: Sequence[Sample], *, shares_prompts: bool) -> float:
        """The FLOPs of training. The backward pass repeats a product for each factor, but for a frozen weight."""
        products = self._forward_flops(micro_batch, shares_prompts)
        frozen = products.weights if self.adapter_weights else 0
        return float(3 * sum(products) - frozen)

    def _forward_flops(self, micro_batch: Sequence[Sample], shares_prompts: bool) -> _ForwardFlops:
        spans: list[tuple[int, int]] = []  # The first position of some inputs, and the one after their last.
        for prompt, neighbours in groupby(micro_batch, lambda sample: sample.prompt):
            shared = len(prompt) - 1 if shares_prompts else 0
            spans.append((0, shared))
            spans += [(shared, len(sample) - 1) for sample in neighbours]  # The last token is only a target.
        inputs = sum(end - start for start, end in spans)
        loss_tokens = sum(sample.completion.num_loss_tokens for sample in micro_batch)
        attention_products = sum(
            width * (_causal_pairs(end, window) - _causal_pairs(start, window))
            for window, width in self.attention_widths.items()
            for start, end in spans
        )
        return _ForwardFlops(
            weights=2 * (inputs * self.layer_weights + loss_tokens * self.output_weights),
            adapters=2 * inputs * self.adapter_weights,
            attention=2 * attention_products,
        )


def _causal_pairs(tokens: int, window: int | None) -> int:
    """The pairs of a query and a key that it sees, among the first `tokens` of a sample."""
    width = min(tokens, window or tokens)
    return width * (width + 1) // 2 + (tokens - width) * width


def _active_weights(model: Any, config: Any) -> int:
    """Counts the layers' weights that multiply one token."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    outside_layers = embeddings | {model.get_output_embeddings().weight}
    convolutions = {module.weight for module in model.modules() if isinstance(module, torch.nn.Conv1d)}
    count = 0
    for weight in model.get_decoder().parameters():
        if weight in convolutions:
            count += weight.numel()
        elif weight.dim() == 3:  # The experts of a layer are one tensor, whose first dimension counts them.
            count += experts_per_token(config) * weight[0].numel()
        elif weight.dim() == 2 and weight not in outside_layers:
            count += weight.numel()
    return count
