"""Where the GPU's time goes in a step."""

from collections.abc import Callable
from typing import Any

from torch import profiler
from torch.autograd import DeviceType  # type: ignore[attr-defined]

from bench.gpu.benchmarks import timing

_KERNELS_SHOWN = 40
_NAME_LENGTH = 200


def kernels(step: Callable[[], object], step_seconds: float) -> dict[str, Any]:
    """Profiles one step. `step_seconds` is its time without the profiler, which slows the host down."""
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as recording:
        timing.seconds(step)
    events = [
        event
        for event in recording.key_averages()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    events.sort(key=lambda event: event.device_time_total, reverse=True)
    return {
        "gpuBusyShare": sum(event.device_time_total for event in events) / 1e6 / step_seconds,
        "launches": sum(event.count for event in events),
        "kernels": [
            {"name": event.key[:_NAME_LENGTH], "calls": event.count, "milliseconds": event.device_time_total / 1e3}
            for event in events[:_KERNELS_SHOWN]
        ],
    }
