"""The work of a GRPO step, the same for every trainer."""

import os
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, STEPS = 4, 8, 32, 5
LEARNING_RATE = 1e-6
CLOCK_VARIABLE = "NRL_BENCH_CLOCK"

_STORY = (
    "A ferry leaves the harbour at dawn with {} passengers, a dozen bicycles and two crates of oranges. The fog is so "
    "thick that the captain cannot see the lighthouse, and the engine has begun to make a noise that nobody on board "
    "has heard before. Continue this story in several long paragraphs, and describe everything in detail."
)


def rows() -> list[dict[str, object]]:
    """About 100 tokens each, with the chat template."""
    return [
        {"prompt": [{"role": "user", "content": _STORY.format(count)}]} for count in range(10, 10 + PROMPTS * STEPS)
    ]


def reward(completions: list[object], **_: object) -> list[float]:
    """Gives every reply an advantage. It is called once a step, so it also serves as both trainers' clock."""
    with Path(os.environ[CLOCK_VARIABLE]).open("a") as clock:
        print(time.time(), file=clock)
    return [float(index % 2) for index in range(len(completions))]
