"""Measures what `rollouts/` costs a step, and how long a search of a million rows takes. It needs no cluster."""

import random
import subprocess
import tempfile
import time
from collections.abc import Iterator

from bench import trainers, work
from bench.measurement import Measurement
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import rollouts
from nrl_api.storage.records import FORMAT_VERSION, RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.samples import Completion, Sample
from nrl_trainer.stored_rollouts.rows import GeneratedRows
from nrl_trainer.stored_rollouts.writer import RolloutWriter

_SPEC = {"model": {"name": "a/b"}, "data": {"train": {"path": "a.jsonl"}}, "rewards": [{"name": "math"}]}
_ROWS = 1_000_000
_SEARCHES = {
    "the worst": ["--worst"],
    "one prompt across steps": ["--row", "17"],
    "a common word": ["--search", "apples"],
    "a text that no row has": ["--search", "no such words"],
    "the best with a common word": ["--best", "--search", "apples"],
}


class _Texts:
    """Makes completions from random words, with the frequencies of Zipf's law. A token has four characters."""

    def __init__(self) -> None:
        self._generator = random.Random(0)
        letters = "etaoinshrdlu0123456789"
        words = ["".join(self._generator.choices(letters, k=2 + rank % 5)) for rank in range(5000)]
        words[300] = "apples"
        by_rank = [1 / (rank + 1) for rank in range(len(words))]
        self._corpus = " ".join(self._generator.choices(words, by_rank, k=4_000_000))

    def take(self, tokens: int) -> str:
        start = self._generator.randrange(len(self._corpus) - 4 * tokens)
        return self._corpus[start : start + 4 * tokens]

    def step(self, step: int, prompts: int, group_size: int, tokens: int) -> GeneratedRows:
        sample = Sample([1], Completion([1] * tokens, []))
        groups = []
        for index in range(prompts):
            prompt = Prompt("", self.take(64), [], {"answer": "18"}, row_index=(step * prompts + index) % 7473)
            rewards = [self._generator.random() for _ in range(group_size)]
            episodes = [Episode((sample,), self.take(tokens), None, reward, {"math": reward}) for reward in rewards]
            groups.append(Group(prompt, episodes))
        return GeneratedRows(step, "train", groups, groups, groups, [0.5] * prompts * group_size)


def cost() -> Iterator[Measurement]:
    """Writes each step at once, as only a run with a checkpoint at every step does. The time is all threads' CPU."""
    texts = _Texts()
    stories = work.stories(4)
    step_seconds = [row["stepSeconds"] for row in trainers.run_nrl(stories).metrics[2:]]
    seconds = _seconds_to_store(texts, 500, stories.batch_size, work.GROUP_SIZE, stories.new_tokens)
    yield Measurement("Storing a step of BENCH=step", "s", seconds, "the step", step_seconds, at_most=0.02)
    yield Measurement("Storing 512 × 16 completions of 8,192 tokens", "s", _seconds_to_store(texts, 3, 512, 16, 8192))


def search() -> Iterator[Measurement]:
    """Times the whole command on a directory of this machine, whose completions have 200 tokens."""
    texts = _Texts()
    with tempfile.TemporaryDirectory() as scratch:
        directory = RunDirectory(scratch)
        directory.write_record(
            RunRecord(format_version=FORMAT_VERSION, name="bench", spec=_SPEC, versions={}, fingerprints={})
        )
        writer = RolloutWriter(TrainingSpec.model_validate(_SPEC), directory, attempt=1)
        for step in range(1, _ROWS // 1000 + 1):
            writer.add(texts.step(step, 125, 8, 200))
        writer.flush()
        megabytes = sum(file.size for file in rollouts.list_files(directory.rollouts)) / 1e6
        yield Measurement(f"The size of {_ROWS:,} rows", "MB", [megabytes])
        for title, flags in _SEARCHES.items():
            seconds = [_seconds_to_find(scratch, flags) for _ in range(3)]
            yield Measurement(f"samples, for {title}", "s", seconds, at_most=2)


def _seconds_to_store(texts: _Texts, steps: int, prompts: int, group_size: int, tokens: int) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        writer = RolloutWriter(TrainingSpec.model_validate(_SPEC), RunDirectory(scratch), attempt=1)
        for step in range(1, steps + 1):
            rows = texts.step(step, prompts, group_size, tokens)
            started = time.process_time()
            writer.add(rows)
            writer.flush()
            seconds.append(time.process_time() - started)
    return seconds


def _seconds_to_find(folder: str, flags: list[str]) -> float:
    started = time.monotonic()
    subprocess.run([trainers.PLUGIN, "samples", folder, *flags, "-o", "json"], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started
