"""The time that it takes to move a 1.5B model's weights and Adam's state to the host, and back."""

from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench.gpu.benchmarks import timing, workloads
from bench.gpu.benchmarks.nrl_step import NrlStep
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.preflight.gpus import GIB

_ROUNDS = 4


def measure(folder: Path, *, tiny: bool) -> dict[str, Any]:
    """Times several rounds. The first is reported apart, since it also pins the buffer."""
    step = NrlStep(workloads.readme_step(folder, tiny=tiny))
    model_state = step.model_state
    offload_seconds = []
    restore_seconds = []
    for _ in range(_ROUNDS):
        step()  # Or the host's copy would still be current, and nothing would move.
        offload_seconds.append(timing.seconds(lambda: model_state.offload(weights=True)))
        left_on_the_gpu = torch.cuda.memory_reserved()
        restore_seconds.append(timing.seconds(lambda: list(model_state.checkpoint_shards(CheckpointContents()))))
    return {
        "offloadSeconds": median(offload_seconds[1:]),
        "restoreSeconds": median(restore_seconds[1:]),
        "firstOffloadSeconds": offload_seconds[0],
        "hostBufferGiB": model_state.host_buffer.nbytes / GIB,
        "leftOnTheGpuGiB": left_on_the_gpu / GIB,
    }
