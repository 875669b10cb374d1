"""Times a training step on one device, a GPU if there is one, against one of plain transformers. It uses no Ray."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import work
from bench.gpu.benchmarks import timing
from bench.gpu.benchmarks.nrl_step import NrlStep
from bench.gpu.benchmarks.transformers_step import TransformersStep
from bench.gpu.benchmarks.workloads import Workload
from bench.measurement import Measurement
from nrl_api.spec.training import Model
from nrl_trainer import devices
from nrl_trainer.models import pretrained
from nrl_trainer.models.flops import ModelFlops

_GPU = torch.cuda.is_available()
_PROMPT, _COMPLETION = map(int, os.environ.get("BENCH_TOKENS", "100,32").split(","))


def measure() -> Iterator[Measurement]:
    path = pretrained.fetch(Model.model_validate({"name": os.environ.get("BENCH_MODEL", work.MODEL)}), weights=True)
    workload = Workload.of(
        Path(path),
        prompts=work.PROMPTS,
        group_size=work.GROUP_SIZE,
        prompt_tokens=range(_PROMPT, _PROMPT + 1),
        completion_tokens=range(_COMPLETION, _COMPLETION + 1),
    )
    step = NrlStep(workload)
    nrl_seconds = timing.repeated(step)
    plain_seconds = timing.repeated(TransformersStep(workload, work.GROUP_SIZE))
    yield Measurement(
        f"A training step on {torch.cuda.get_device_name() if _GPU else 'the CPU'}",
        "tokens/s",
        [workload.tokens / seconds for seconds in nrl_seconds],
        "transformers",
        [workload.tokens / seconds for seconds in plain_seconds],
    )
    # Each is credited with the products that it cannot do without, so sharing a prompt does not raise its MFU.
    samples = [training_sample.sample for training_sample in workload.samples]
    plain_flops = ModelFlops.of(workload.config).forward_and_backward(samples, shares_prompts=False)
    peak = _peak_flops()
    yield Measurement(
        f"Its MFU, of {peak / 1e12:.3g} TFLOP/s",
        "%",
        [100 * step.flops / seconds / peak for seconds in nrl_seconds],
        "transformers",
        [100 * plain_flops / seconds / peak for seconds in plain_seconds],
    )


def _peak_flops() -> float:
    """Returns the maker's peak if BENCH_PEAK_TFLOPS gives it, and else what a large matrix product reaches."""
    if tflops := os.environ.get("BENCH_PEAK_TFLOPS"):
        return float(tflops) * 1e12
    size = 8192 if _GPU else 2048
    matrix = torch.randn(size, size, device=devices.device(_GPU), dtype=devices.DTYPES[devices.best_precision(_GPU)])
    return float(2 * size**3 / min(timing.repeated(lambda: matrix @ matrix)))
