"""Our trainer and TRL's, in turn, on the same work."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from bench import trainers, work
from bench.figures import Figure
from bench.trainers import Seen

_WARM_UP = 2  # Steps that do not count: both trainers' memory still grows in them.
_PHASES = ("sync", "generate", "score", "learn", "idle")


def step() -> Iterator[Figure]:
    stories = work.stories(_WARM_UP + 4)
    ours = trainers.ours(stories)
    theirs = trainers.trl(stories)
    yield from _steps("GRPO, 32 new tokens", ours, theirs, stories, faster=3)
    yield Figure("GRPO, 32 new tokens: peak memory", "GiB", [ours.peak_gib], "TRL", [theirs.peak_gib], at_most=1.5)


def gsm8k() -> Iterator[Figure]:
    problems = work.gsm8k(_WARM_UP + 3)
    yield from _steps(
        "GRPO on GSM8K, 128 new tokens", trainers.ours(problems), trainers.trl(problems), problems, faster=1.8
    )


def learning() -> Iterator[Figure]:
    turns = [[trainer(work.quickstart(seed)).ends for trainer in (trainers.ours, trainers.trl)] for seed in range(3)]
    ours, theirs = zip(*turns, strict=True)
    yield Figure(
        "Time to reward 0.9", "s", [ends[-1] for ends in ours], "TRL", [ends[-1] for ends in theirs], at_most=1
    )
    yield Figure("Of that, to the end of step 1", "s", [ends[0] for ends in ours], "TRL", [ends[0] for ends in theirs])
    yield Figure("Steps to reward 0.9", "steps", list(map(len, ours)), "TRL", list(map(len, theirs)))


def sft() -> Iterator[Figure]:
    yield _supervised("sft")


def dpo() -> Iterator[Figure]:
    yield _supervised("dpo")


def _steps(what: str, ours: Seen, theirs: Seen, done: work.Work, faster: float) -> Iterator[Figure]:
    paces = [
        [60 / (end - start) for start, end in pairwise(each.ends[_WARM_UP - 1 : done.weighed_after])]
        for each in (ours, theirs)
    ]
    yield Figure(what, "steps/min", paces[0], "TRL", paces[1], at_least=faster)
    for phase in _PHASES:
        if (
            median(seconds := [row.get(f"{phase}Seconds", 0) for row in ours.metrics[_WARM_UP : done.weighed_after]])
            >= 0.01
        ):
            yield Figure(f"  {phase}", "s", seconds)


def _supervised(algorithm: str) -> Figure:
    """By whole passes over the rows, which have the same tokens in any order. The first warms up."""
    rows = work.preferences(algorithm, epochs=4)
    ours = trainers.ours(rows)
    theirs = trainers.trl(rows)
    tokens = sum(row["tokens"] for row in ours.metrics[: work.EPOCH])
    paces = [
        [tokens / (end - start) for start, end in pairwise(each.ends[work.EPOCH - 1 :: work.EPOCH])]
        for each in (ours, theirs)
    ]
    return Figure(algorithm.upper(), "tokens/s", paces[0], "TRL", paces[1], at_least=1.3)
