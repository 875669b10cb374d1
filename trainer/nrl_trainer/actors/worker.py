"""What train workers and engine workers have in common."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from nrl_trainer import debugging
from nrl_trainer.node_checks import infiniband, worker_checks

with worker_checks.importing():
    import ray
    import torch

    from nrl_trainer import devices
    from nrl_trainer.actors.download_relay import Download
    from nrl_trainer.actors.gpu_usage import GpuSampler, GpuUsage


@debugging.with_post_mortem
class Worker:
    """A Ray actor that will load a model."""

    def location(self) -> tuple[str, list[str]]:
        """Returns its Ray node, which is a pod, and the GPUs that Ray gave it."""
        return ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]

    def prepare(self, title: str, folder: Path, downloads: Sequence[Download], nccl_crosses_pods: bool = False) -> None:
        """Makes the process known to the debugger under `title`, checks its pod, and downloads the models."""
        debugging.register_process(folder, title)
        if nccl_crosses_pods:
            infiniband.require_lockable_memory()
        for download in downloads:
            download.fetch()

    def best_precision(self, gpu: bool) -> devices.Precision:
        worker_checks.check_devices(gpu, 1)
        return devices.best_precision(gpu)

    def gpu_usage(self) -> list[GpuUsage]:
        """Returns the use of each of its GPUs since the last call. The first call only begins to measure."""
        return self._gpu_sampler.take()

    @cached_property
    def _gpu_sampler(self) -> GpuSampler:
        return GpuSampler()

    def gpu_bytes(self) -> int:
        worker_checks.check_devices(True, 1)
        return int(torch.cuda.get_device_properties(devices.device(gpu=True)).total_memory)
