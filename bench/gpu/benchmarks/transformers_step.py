"""The same step in plain transformers, as one would tune it without packing.

It has float32 weights under autocast, PyTorch's fused attention with no mask, fused AdamW and no recomputation. Samples
are sorted by length so that they need little padding, and only completions get logits.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from bench.gpu.benchmarks.workloads import Workload
from nrl_trainer import devices
from nrl_trainer.algorithms.objectives import TrainingSample


class _MicroBatch(NamedTuple):
    """A padded micro-batch, which is on the device before the step begins."""

    inputs: Tensor  # Padded on the right, which causal attention never looks at.
    rows: Tensor  # Of the flattened inputs, those that predict a completion's token.
    targets: Tensor
    weights: Tensor


class TransformersStep:
    """A callable training step."""

    def __init__(self, workload: Workload, micro_batch_size: int) -> None:
        gpu = torch.cuda.is_available()
        self._workload = workload
        self._device = devices.device(gpu)
        self._precision = devices.best_precision(gpu)
        self._model = AutoModelForCausalLM.from_pretrained(workload.path, dtype=torch.float32, device_map=self._device)
        self._adam = torch.optim.AdamW(self._model.parameters(), lr=1e-6, weight_decay=0, fused=True)
        self.split(micro_batch_size)

    def split(self, size: int) -> None:
        """Makes micro-batches of `size` samples."""
        samples = sorted(self._workload.samples, key=len, reverse=True)
        self._micro_batches = [self._collate(samples[start : start + size]) for start in range(0, len(samples), size)]

    def compile_layers(self) -> None:
        for layer in self._model.base_model.layers:
            layer.compile()

    def __call__(self) -> None:
        for inputs, rows, targets, weights in self._micro_batches:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._precision == "bfloat16"):
                hidden = self._model.base_model(inputs, use_cache=False).last_hidden_state
                logits = self._model.get_output_embeddings()(hidden.flatten(0, 1).index_select(0, rows))
            (cross_entropy(logits.float(), targets, reduction="none") * weights).sum().backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1)
        self._adam.step()
        self._adam.zero_grad()

    def _collate(self, micro_batch: list[TrainingSample]) -> _MicroBatch:
        samples = [weighted.sample for weighted in micro_batch]
        unpadded = [torch.tensor([*sample.prompt, *sample.completion.tokens[:-1]]) for sample in samples]
        inputs = pad_sequence(unpadded, batch_first=True)
        starts = range(0, inputs.numel(), inputs.shape[1])
        rows = [
            start + offset
            for start, sample in zip(starts, samples, strict=True)
            for offset in range(len(sample.prompt) - 1, len(sample) - 1)
        ]
        targets = [token for sample in samples for token in sample.completion.tokens]
        weights = [
            weighted.loss_weight * advantage
            for weighted in micro_batch
            for advantage in weighted.token_advantages or ()
        ]
        columns = (inputs, torch.tensor(rows), torch.tensor(targets), torch.tensor(weights))
        return _MicroBatch(*(column.to(self._device) for column in columns))
