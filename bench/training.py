"""Compares our trainer with TRL's, by running one after the other on the same workload."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median

from bench import trainers, work
from bench.measurement import Measurement
from bench.trainers import TrainerTrace

_WARM_UP_STEPS = 2  # These do not count: both trainers' memory still grows in them.
_PHASES = ("sync", "generate", "score", "learn", "idle")


def step() -> Iterator[Measurement]:
    stories = work.stories(_WARM_UP_STEPS + 4)
    ours = trainers.run_nrl(stories)
    theirs = trainers.run_trl(stories)
    yield from _compare_steps("GRPO, 32 new tokens", ours, theirs, stories, min_speedup=3)
    yield Measurement("GRPO, 32 new tokens: peak memory", "GiB", [ours.peak_gib], "TRL", [theirs.peak_gib], at_most=1.5)


def step_in_float32() -> Iterator[Measurement]:
    stories = replace(work.stories(_WARM_UP_STEPS + 4), float32=True)
    ours = trainers.run_nrl(stories)
    theirs = trainers.run_trl(stories)
    yield from _compare_steps("GRPO in float32, 32 new tokens", ours, theirs, stories, min_speedup=3)


def gsm8k() -> Iterator[Measurement]:
    problems = work.gsm8k(_WARM_UP_STEPS + 3)
    yield from _compare_steps(
        "GRPO on GSM8K, 128 new tokens",
        trainers.run_nrl(problems),
        trainers.run_trl(problems),
        problems,
        min_speedup=1.8,
    )


def learning() -> Iterator[Measurement]:
    ours = []
    theirs = []
    for seed in range(3):
        ours.append(trainers.run_nrl(work.quickstart(seed)).step_ends)
        theirs.append(trainers.run_trl(work.quickstart(seed)).step_ends)
    yield Measurement(
        "Time to reward 0.9", "s", [ends[-1] for ends in ours], "TRL", [ends[-1] for ends in theirs], at_most=1
    )
    yield Measurement(
        "Of that, to the end of step 1", "s", [ends[0] for ends in ours], "TRL", [ends[0] for ends in theirs], at_most=1
    )
    yield Measurement("Steps to reward 0.9", "steps", list(map(len, ours)), "TRL", list(map(len, theirs)))


def sft() -> Iterator[Measurement]:
    yield _supervised("sft")


def dpo() -> Iterator[Measurement]:
    yield _supervised("dpo")


def _compare_steps(
    what: str, ours: TrainerTrace, theirs: TrainerTrace, workload: work.TrainingWorkload, min_speedup: float
) -> Iterator[Measurement]:
    rates = [
        [
            60 / (end - start)
            for start, end in pairwise(trace.step_ends[_WARM_UP_STEPS - 1 : workload.memory_after_step])
        ]
        for trace in (ours, theirs)
    ]
    yield Measurement(what, "steps/min", rates[0], "TRL", rates[1], at_least=min_speedup)
    for phase in _PHASES:
        seconds = [row.get(f"{phase}Seconds", 0) for row in ours.metrics[_WARM_UP_STEPS : workload.memory_after_step]]
        if median(seconds) >= 0.01:
            yield Measurement(f"  {phase}", "s", seconds)


def _supervised(algorithm: str) -> Measurement:
    """Compares complete passes over the rows, which have the same tokens in any order. The first only warms up."""
    workload = work.preferences(algorithm, epochs=4)
    ours = trainers.run_nrl(workload)
    theirs = trainers.run_trl(workload)
    tokens = sum(row["tokens"] for row in ours.metrics[: work.EPOCH_STEPS])
    rates = [
        [tokens / (end - start) for start, end in pairwise(trace.step_ends[work.EPOCH_STEPS - 1 :: work.EPOCH_STEPS])]
        for trace in (ours, theirs)
    ]
    return Measurement(algorithm.upper(), "tokens/s", rates[0], "TRL", rates[1], at_least=1.3)
