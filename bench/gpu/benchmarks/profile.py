"""Where the GPU's time goes in a step of the README's manifest."""

from pathlib import Path
from statistics import median
from typing import Any

from torch import profiler
from torch.autograd import DeviceType  # type: ignore[attr-defined]

from bench.gpu.benchmarks import timing, workloads
from bench.gpu.benchmarks.nrl_step import NrlStep

_KERNELS_SHOWN = 30
_NAME_LENGTH = 140


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    """The step's time is taken without the profiler, which slows the host down."""
    step = NrlStep(workloads.readme_step(folder, tiny=tiny))
    step_seconds = median(timing.repeated(step))
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as recording:
        timing.seconds(step)
    kernels = [
        event
        for event in recording.key_averages()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    kernels.sort(key=lambda event: event.device_time_total, reverse=True)
    return {
        "stepSeconds": step_seconds,
        "gpuBusyShare": sum(event.device_time_total for event in kernels) / 1e6 / step_seconds,
        "launches": sum(event.count for event in kernels),
        "kernels": [
            {"name": event.key[:_NAME_LENGTH], "calls": event.count, "milliseconds": event.device_time_total / 1e3}
            for event in kernels[:_KERNELS_SHOWN]
        ],
    }
