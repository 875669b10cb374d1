"""What the benchmarks train on: a model, the settings of a run, and a step's samples."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from bench.gpu.benchmarks.shapes import random_model
from nrl_trainer.algorithms.objectives import TrainingSample
from nrl_trainer.samples import Completion, Sample


@dataclass(frozen=True)
class Workload:
    """A model and the samples of one step."""

    path: Path
    config: Any  # The model's, from transformers.
    samples: list[TrainingSample]

    @classmethod
    def of(
        cls, path: Path, *, prompts: int, group_size: int, prompt_tokens: range, completion_tokens: range
    ) -> "Workload":
        """Makes random samples. Lengths are drawn evenly from the ranges, and every completion has an advantage."""
        config = AutoConfig.from_pretrained(path)
        rng = random.Random(0)

        def tokens(lengths: range) -> list[int]:
            return rng.choices(range(config.vocab_size), k=rng.choice(lengths))

        drawn = []
        for prompt in (tokens(prompt_tokens) for _ in range(prompts)):
            for completion in (tokens(completion_tokens) for _ in range(group_size)):
                drawn.append(Sample(prompt, Completion(completion, [0.0] * len(completion))))
        weight = 1 / sum(sample.completion.num_loss_tokens for sample in drawn)
        samples = [
            TrainingSample(sample, weight, [rng.gauss(0, 1)] * sample.completion.num_loss_tokens) for sample in drawn
        ]
        return cls(path, config, samples)

    @property
    def tokens(self) -> int:
        """The tokens of all prompts and completions. A prompt counts for each of its samples."""
        return sum(map(len, self.samples))


def readme_step(folder: Path, *, tiny: bool, shape: str = "qwen2.5-1.5b") -> Workload:
    """A step of the README's manifest: 16 prompts of GSM8K's length, with 8 completions of up to 512 tokens each."""
    if tiny:
        path = random_model(folder, "tiny")
        return Workload.of(path, prompts=2, group_size=4, prompt_tokens=range(4, 9), completion_tokens=range(4, 17))
    path = random_model(folder, shape)
    return Workload.of(path, prompts=16, group_size=8, prompt_tokens=range(60, 161), completion_tokens=range(96, 513))


def long_samples(folder: Path, *, tiny: bool) -> Workload:
    """Four samples of 16,384 tokens for Qwen3-0.6B's shape. They share nothing, and all but one token are trained."""
    path, length = (random_model(folder, "tiny"), 64) if tiny else (random_model(folder, "qwen3-0.6b"), 16384)
    return Workload.of(
        path, prompts=4, group_size=1, prompt_tokens=range(1, 2), completion_tokens=range(length - 1, length)
    )
