"""Measures how busy a process's GPUs are, and how much of their memory is taken, by any process."""

import logging
import threading
import time
from dataclasses import dataclass
from statistics import fmean

import torch

log = logging.getLogger(__name__)
_SAMPLE_SECONDS = 1  # NVML's utilization covers at most the last second.


@dataclass(frozen=True)
class GpuUsage:
    """One GPU's use over some time."""

    utilization: float  # The share of the time in which a kernel ran.
    memory_bytes: int  # At its highest.


class GpuSampler:
    """Reads NVML in a thread of its own, for as long as the process lives. That needs no CUDA context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples: list[list[GpuUsage]] = []  # [time][GPU]
        threading.Thread(target=self._sample_forever, daemon=True).start()

    def take(self) -> list[GpuUsage]:
        """Returns each GPU's use since the last call, or nothing if there has been no sample since."""
        with self._lock:
            samples = self._samples
            self._samples = []
        return [
            GpuUsage(fmean(sample.utilization for sample in of_gpu), max(sample.memory_bytes for sample in of_gpu))
            for of_gpu in zip(*samples, strict=True)
        ]

    def _sample_forever(self) -> None:
        while True:
            try:
                usages = [
                    GpuUsage(torch.cuda.utilization(gpu) / 100, torch.cuda.device_memory_used(gpu))
                    for gpu in range(torch.cuda.device_count())
                ]
            except Exception as error:  # noqa: BLE001 - NVML has an error class for each code, and may be missing
                log.warning("spec.monitors.gpus: this worker's GPUs cannot be measured: %s", error)
                return
            with self._lock:
                self._samples.append(usages)
            time.sleep(_SAMPLE_SECONDS)
