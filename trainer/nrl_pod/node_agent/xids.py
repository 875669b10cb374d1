"""Watches for the Xid errors that NVIDIA's driver reports for this pod's GPUs. A process may see one only as a hang."""

import logging
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)

# The Xids that a program cannot cause: ECC, NVLink, a GPU off the bus, and its firmware.
_HARDWARE_XIDS = {48, 62, 64, 74, 79, 94, 95, 119, 120, 140}


class Xids:
    """Collects the Xids of all GPUs from its creation on. Without NVML it finds none."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._events: Any = None
        try:
            import pynvml
        except ImportError:
            return
        try:
            pynvml.nvmlInit()
            self._events = pynvml.nvmlEventSetCreate()
            for index in range(pynvml.nvmlDeviceGetCount()):
                gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, self._events)
        except pynvml.NVMLError as error:
            log.warning("GPU faults will be known only by CUDA's own errors, since NVML says: %s", error)

    def faults(self) -> list[int]:
        """Returns the hardware faults so far. It never waits for more."""
        if self._events:
            import pynvml

            with suppress(pynvml.NVMLError):  # A time-out, once none is left.
                while True:
                    self._seen.add(pynvml.nvmlEventSetWait_v2(self._events, 1).eventData)
        return sorted(self._seen & _HARDWARE_XIDS)
