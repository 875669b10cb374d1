"""The workloads that a training benchmark gives to both trainers."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_trainer.tasks import counting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("BENCH_DATA") or Path(__file__).parents[2] / "shared/data")
PROMPTS = 4
GROUP_SIZE = 8
EPOCH_STEPS = 4  # An epoch of SFT or DPO has so many steps.
_SUPERVISED_BATCH_SIZE = 16

_STORY = (
    "A ferry leaves the harbour at dawn with {} passengers, a dozen bicycles and two crates of oranges. The fog is so "
    "thick that the captain cannot see the lighthouse, and the engine has begun to make a noise that nobody on board "
    "has heard before. Continue this story in several long paragraphs, and describe everything in detail."
)


@dataclass(frozen=True)
class TrainingWorkload:
    """The data and settings of a training run, in a form that both trainers can be given."""

    algorithm: str
    rows: list[dict[str, Any]]
    steps: int
    batch_size: int = PROMPTS
    new_tokens: int = 0
    reward: str = "bench.work:alternating"
    learning_rate: float = 1e-6
    seed: int = 0
    float32: bool = False  # Whether both compute in it even on a CPU that has bfloat16.
    until_reward: float | None = None  # The trainer is ended at the first step that has it.
    # Memory is read from the end of this step on, since to read it slows a trainer. Neither gives any back before.
    memory_after_step: int | None = None


def alternating(completions: list[object], **_: object) -> list[float]:
    """Gives every completion an advantage, so that none can be skipped."""
    return [float(index % 2) for index in range(len(completions))]


def counted(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    return counting.reward([messages[0]["content"] for messages in completions], answer)


def stories(steps: int) -> TrainingWorkload:
    """Returns prompts of about 100 tokens, with the chat template. One more step follows, to read the memory in."""
    rows = [{"prompt": _chat(_STORY.format(10 + index))} for index in range(PROMPTS * (steps + 1))]
    return TrainingWorkload("grpo", rows, steps + 1, new_tokens=32, memory_after_step=steps)


def gsm8k(steps: int) -> TrainingWorkload:
    lines = _read("gsm8k/train.jsonl").splitlines()[: PROMPTS * steps]
    return TrainingWorkload(
        "grpo", [{"prompt": _chat(json.loads(line)["question"])} for line in lines], steps, new_tokens=128
    )


def quickstart(seed: int) -> TrainingWorkload:
    rows = [row | {"prompt": _chat(str(row["prompt"]))} for row in counting.rows()]
    return TrainingWorkload(
        "grpo", rows, 60, new_tokens=8, reward="bench.work:counted", learning_rate=3e-5, seed=seed, until_reward=0.9
    )


def preferences(algorithm: str, epochs: int) -> TrainingWorkload:
    source_rows = json.loads(_read("preferences/instruction-data-with-preference.json"))
    sides = {"completion": "chosen"} if algorithm == "sft" else {"chosen": "chosen", "rejected": "rejected"}
    rows = [
        {"prompt": _chat(f"{row['instruction']}\n\n{row['input']}".strip())}
        | {column: _chat(row[source], "assistant") for column, source in sides.items()}
        for row in source_rows[: _SUPERVISED_BATCH_SIZE * EPOCH_STEPS]
    ]
    return TrainingWorkload(algorithm, rows, epochs * EPOCH_STEPS, _SUPERVISED_BATCH_SIZE)


def _chat(text: str, role: str = "user") -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _read(name: str) -> str:
    if not (DATA / name).is_file():
        raise SystemExit(f"error: {DATA / name} is missing; set BENCH_DATA, as docs/performance.md says")
    return (DATA / name).read_text(encoding="utf-8")
