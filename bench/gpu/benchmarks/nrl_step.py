"""nrl's training step on one device, with neither Ray nor an engine: forward, backward, clipping and Adam."""

import os
from dataclasses import asdict, replace
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]

from bench.gpu.benchmarks import profile, timing
from bench.gpu.benchmarks.workloads import Workload
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer import devices
from nrl_trainer.algorithms.objectives import PolicyGradientObjective
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.backends import packing
from nrl_trainer.backends.fsdp.backend import FsdpBackend
from nrl_trainer.backends.model_state import ModelState
from nrl_trainer.backends.protocol import BackendConfig, Packing
from nrl_trainer.models import pretrained
from nrl_trainer.models.flops import ModelFlops, peak_flops
from nrl_trainer.preflight import gpu_footprint, memory_plan
from nrl_trainer.preflight.gpus import GIB
from nrl_trainer.preflight.model_shape import ModelShape


class NrlStep:
    """A callable training step, with a manifest's defaults and the memory plan that such a run would get."""

    def __init__(self, workload: Workload) -> None:
        gpu = torch.cuda.is_available()
        self._workload = workload
        self._spec = _spec(workload, gpu)
        self._shape = ModelShape.of(pretrained.build_meta_model(workload.config), max(map(len, workload.samples)))
        _init_process_group(gpu)
        plan = memory_plan.minimal(self._spec)
        if gpu:
            plan = memory_plan.for_gpus(self._spec, self._shape, torch.cuda.get_device_properties(0).total_memory)
        self._config = BackendConfig(
            str(workload.path),
            devices.best_precision(gpu),
            gpu,
            self._spec.training,
            packing=Packing.SHARED_PROMPTS if self._spec.training.share_prompts else Packing.PACKED,
            plan=plan.trainer,
        )
        self.model_state = ModelState(FsdpBackend, self._config)
        self.set_max_tokens(self._spec.training.max_tokens_per_device)
        fns = AlgorithmFns.load(self._spec.algorithm)
        self._objective = PolicyGradientObjective(self._spec.algorithm, fns.loss, fns.kl, None)

    def set_max_tokens(self, max_tokens_per_device: int) -> None:
        """Splits the batch anew."""
        training = self._spec.training.model_copy(update={"max_tokens_per_device": max_tokens_per_device})
        self._spec = self._spec.model_copy(update={"training": training})
        (self.micro_batches,) = packing.split(self._workload.samples, replace(self._config, training=training), 1)

    def __call__(self) -> None:
        self.model_state.train_step(self.micro_batches, "policy", self._objective, self._spec.training.learning_rate)

    @property
    def flops(self) -> float:
        """The FLOPs that the step cannot do without, so that to share a prompt does not raise the MFU."""
        model = ModelFlops.of(self._workload.config)
        shares_prompts = self._config.shares_prompts
        micro_batches = ([weighted.sample for weighted in micro_batch] for micro_batch in self.micro_batches)
        return sum(model.forward_and_backward(samples, shares_prompts=shares_prompts) for samples in micro_batches)

    def metrics(self) -> dict[str, Any]:
        """Times the step on a GPU."""
        first_seconds = timing.seconds(self)
        torch.cuda.reset_peak_memory_stats()
        seconds = timing.repeated(self)
        peak = peak_flops(torch.cuda.get_device_name(), self._config.precision)
        return {
            "tokensPerSecond": self._workload.tokens / median(seconds),
            "mfu": peak and self.flops / median(seconds) / peak,
            "seconds": seconds,
            "firstStepSeconds": first_seconds,
            "tokens": self._workload.tokens,
            "microBatches": len(self.micro_batches),
            "peakReservedGiB": torch.cuda.max_memory_reserved() / GIB,
            "estimatedGiB": gpu_footprint.trainer_need(self._spec, self._shape, self._config.plan).likely / GIB,
            "plan": asdict(self._config.plan),
        } | profile.kernels(self, median(seconds))


def _spec(workload: Workload, gpu: bool) -> TrainingSpec:
    return TrainingSpec.model_validate(
        {
            "model": {"name": str(workload.path)},
            "data": {"train": {"path": "unused.jsonl"}},
            "rewards": [{"name": "math"}],
            "cluster": {"trainer": {"gpus": int(gpu)}},
        }
    )


def _init_process_group(gpu: bool) -> None:
    """Sets the process up as a run's only rank."""
    devices.prepare_for_training(gpu)
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo", store=HashStore(), rank=0, world_size=1)
