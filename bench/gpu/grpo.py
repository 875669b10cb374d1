"""GRPO through `python -m nrl_trainer`, with a colocated engine and weights sent by CUDA IPC.

A tiny model trains until its reward has risen. A model of a real shape takes a few steps, for its memory and its times.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from bench.gpu.errors import CheckFailedError
from bench.gpu.host_memory import HostPeaks
from bench.gpu.stand_in.ray.actor import PEAKS_VARIABLE
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import TRAINER_COMMAND, TrainingJobConfig
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.manifests.merge import merge
from nrl_trainer.hub import weight_files
from nrl_trainer.hub.weight_files import Shape
from tests.support.common import tiny_model, tiny_tokenizer

MIN_REWARD_RISE = 0.3  # From the mean of the first three steps to that of the last three.
MAX_LOGPROB_GAP = 0.05  # Between the engine and the trainer. An engine that missed an update would be further off.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# The first of its two checkpoints is written in the background.
_LEARNING_RUN = {
    "algorithm": {"groupSize": 16},
    "training": {"steps": 12, "batchSize": 2, "learningRate": 3e-3},
    "rollout": {"maxNewTokens": 8},
    "checkpoints": {"everySteps": 6},
}
_TIMED_RUN = {"training": {"steps": 6}}  # With the defaults of the README's manifest.
_WARM_UP_STEPS = 2
_TIMES = ("stepSeconds", "generateSeconds", "learnSeconds", "syncSeconds", "mfu", "tokensPerSecondPerGpu")
_SAMPLE_SECONDS = 0.5


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The share of tokens whose id is a multiple of four, so a random model earns about 0.25."""
    return [fmean(token % 4 == 0 for token in tokens) for tokens in completion_ids]


def measure(
    folder: Path, *, tiny: bool, changes: dict[str, Any], shape: str | None = None, has_experts: bool = False
) -> dict[str, Any]:
    """`changes` is a merge patch of the run's spec."""
    with tempfile.TemporaryDirectory(dir=folder) as name:  # A large model's checkpoints must not stay.
        scratch = Path(name)
        model = scratch / "model"
        if shape:
            _link_random_model(folder, "tiny" if tiny else shape, model)
        elif has_experts:
            tiny_model(model, "qwen3_moe", **_EXPERTS)
        else:
            tiny_model(model, "qwen3", tie_word_embeddings=True)
        spec = _spec(model, merge(_TIMED_RUN if shape and not tiny else _LEARNING_RUN, changes))
        directory = RunDirectory(str(scratch / "run"))
        failure, memory = _train(spec, directory, scratch)
        rows = directory.metrics()
        metrics = memory | {"steps": rows, "spec": spec.without_defaults()}
        if failure:
            raise CheckFailedError([f"the trainer failed: {failure}"], metrics)
        problems = _stored_problems(directory, model, spec.training.steps)

    summary = {"logprobGap": max(row["logprobGap"] for row in rows)}
    if not summary["logprobGap"] <= MAX_LOGPROB_GAP:
        problems.append(f"logprobGap reached {summary['logprobGap']:.3g}, over {MAX_LOGPROB_GAP}")
    if shape:
        warm_rows = rows[_WARM_UP_STEPS:]
        reported = [name for name in _TIMES if name in rows[-1]]  # A GPU whose peak is unknown has no MFU.
        summary |= {name: median(row[name] for row in warm_rows) for name in reported}
    else:
        rewards = [row["reward"] for row in rows]
        summary |= {"firstReward": fmean(rewards[:3]), "lastReward": fmean(rewards[-3:])}
        if (rise := summary["lastReward"] - summary["firstReward"]) < MIN_REWARD_RISE:
            problems.append(f"the reward rose by {rise:.2f}, less than {MIN_REWARD_RISE}")
    if problems:
        raise CheckFailedError(problems, summary | metrics)
    return summary | metrics


def _link_random_model(folder: Path, shape: str, model: Path) -> None:
    """Links to the model that the benchmarks share, and adds the tokenizer that they do without."""
    from bench.gpu.benchmarks.shapes import random_model

    shutil.copytree(random_model(folder, shape), model, copy_function=os.link)
    tiny_tokenizer().save_pretrained(model)
    torch.cuda.empty_cache()


def _spec(model: Path, changes: dict[str, Any]) -> TrainingSpec:
    document = {
        "model": {"name": str(model), "dtype": "bfloat16"},
        "data": {"train": {"path": "builtin:counting"}, "maxPromptTokens": 64},
        "rewards": [{"name": f"{__name__}:{reward.__name__}"}],
        "cluster": {"trainer": {"gpus": min(1, torch.cuda.device_count())}},
        "checkpoints": {"keep": 1},
        "monitors": {"gpus": True},
    }
    return TrainingSpec.model_validate(merge(document, changes))


def _train(spec: TrainingSpec, directory: RunDirectory, scratch: Path) -> tuple[str | None, dict[str, Any]]:
    """Why the trainer failed, if it did, and the peak memory of its processes."""
    channel = scratch / "channel"
    prestop_lock = scratch / "prestop-lock"
    gpu_peaks = scratch / "gpu-peaks"
    for folder in (channel, prestop_lock, gpu_peaks):
        folder.mkdir()
    job_config = TrainingJobConfig(
        name="grpo",
        attempt=1,
        spec=spec,
        run_directory=str(directory.path),
        channel=str(channel),
        door=str(prestop_lock),
        local=True,
    )
    file = scratch / "job-config.json"
    file.write_text(job_config.dumps())
    # A local trainer ends its process group when its standard input closes, so it cannot outlive this process.
    with subprocess.Popen(
        [sys.executable, *TRAINER_COMMAND, str(file)],
        cwd=scratch,
        env=os.environ | {PEAKS_VARIABLE: str(gpu_peaks)},
        stdin=subprocess.PIPE,
        start_new_session=True,
    ) as trainer:
        host = HostPeaks(trainer.pid)
        while trainer.poll() is None:
            host.sample()
            time.sleep(_SAMPLE_SECONDS)
    gpu = {
        peak.stem: {kind: round(size / 2**30, 3) for kind, size in json.loads(peak.read_text()).items()}
        for peak in gpu_peaks.iterdir()
    }
    result = Channel(channel, job_config.attempt).summary().ended
    reason = result.message if result else f"its process ended with code {trainer.returncode}"
    return reason if trainer.returncode else None, {"peakHostGiB": host.gib(), "peakGpuGiB": gpu}


def _stored_problems(directory: RunDirectory, model: Path, steps: int) -> list[str]:
    problems = []
    if [stored.step for stored in directory.checkpoints.complete()] != [steps]:
        problems.append(f"the checkpoint of step {steps} is not the one that was kept")
    if _shapes(directory.model) != _shapes(model):
        problems.append("the exported model has other tensors than the one that was loaded")
    return problems


def _shapes(model: Path) -> dict[str, Shape]:
    with weight_files.opened(model) as weights:
        return weights.shapes()
