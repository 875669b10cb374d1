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
    """The first offload also pins the buffer."""
    step = NrlStep(workloads.readme_step(folder, tiny=tiny))
    trainee = step.trainee
    out = []
    back = []
    for _ in range(_ROUNDS):
        step()  # Or the host's copy would still be current, and nothing would move.
        out.append(timing.seconds(lambda: trainee.offload(weights=True)))
        left_on_the_gpu = torch.cuda.memory_reserved()
        back.append(timing.seconds(lambda: list(trainee.checkpoint_shards(CheckpointContents()))))
    return {
        "offloadSeconds": median(out[1:]),
        "restoreSeconds": median(back[1:]),
        "firstOffloadSeconds": out[0],
        "hostBufferGiB": trainee.host_buffer.nbytes / GIB,
        "leftOnTheGpuGiB": left_on_the_gpu / GIB,
    }
