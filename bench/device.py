"""A training step on one device, with neither Ray nor vLLM, beside a plain one of transformers. A GPU, if any."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import work
from bench.figures import Figure
from bench.gpu.benchmarks import timing
from bench.gpu.benchmarks.nrl_step import NrlStep
from bench.gpu.benchmarks.transformers_step import TransformersStep
from bench.gpu.benchmarks.workloads import Workload
from nrl_api.spec.training import Model
from nrl_trainer import devices
from nrl_trainer.models import pretrained
from nrl_trainer.models.flops import ModelFlops

_GPU = torch.cuda.is_available()
_PROMPT, _COMPLETION = map(int, os.environ.get("BENCH_TOKENS", "100,32").split(","))


def measure() -> Iterator[Figure]:
    path = pretrained.fetch(Model.model_validate({"name": os.environ.get("BENCH_MODEL", work.MODEL)}), weights=True)
    workload = Workload.of(
        Path(path),
        prompts=work.PROMPTS,
        group_size=work.SAMPLES,
        prompt_tokens=range(_PROMPT, _PROMPT + 1),
        completion_tokens=range(_COMPLETION, _COMPLETION + 1),
    )
    step = NrlStep(workload)
    ours = timing.repeated(step)
    plain = timing.repeated(TransformersStep(workload, work.SAMPLES))
    yield Figure(
        f"A training step on {torch.cuda.get_device_name() if _GPU else 'the CPU'}",
        "tokens/s",
        [workload.tokens / seconds for seconds in ours],
        "transformers",
        [workload.tokens / seconds for seconds in plain],
    )
    # Each is credited with the products that it cannot do without, so sharing a prompt does not raise its MFU.
    samples = [each.sample for each in workload.samples]
    plain_flops = ModelFlops.of(workload.config).forward_and_backward(samples, shares_prompts=False)
    peak = _peak()
    yield Figure(
        f"Its MFU, of {peak / 1e12:.3g} TFLOP/s",
        "%",
        [100 * step.flops / seconds / peak for seconds in ours],
        "transformers",
        [100 * plain_flops / seconds / peak for seconds in plain],
    )


def _peak() -> float:
    """The maker's figure if it is given, and else what a large product reaches."""
    if given := os.environ.get("BENCH_PEAK_TFLOPS"):
        return float(given) * 1e12
    size = 8192 if _GPU else 2048
    matrix = torch.randn(size, size, device=devices.device(_GPU), dtype=devices.DTYPES[devices.best_precision(_GPU)])
    return float(2 * size**3 / min(timing.repeated(lambda: matrix @ matrix)))
