"""A Ray program that fits a line, reports its steps and checkpoints, saves on SIGTERM, and resumes."""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import ray

STEPS = int(sys.argv[1])


@ray.remote
def gradient(slope: float, seed: int) -> float:
    x = random.Random(seed).uniform(-1, 1)
    time.sleep(0.3)
    return 2 * (slope - 3) * x * x


def report(**fields: object) -> None:
    with Path(os.environ["NRL_PROGRESS"]).open("a") as file:
        file.write(json.dumps(fields) + "\n")


def save(step: int, slope: float) -> None:
    file = Path(os.environ["NRL_RUN_DIRECTORY"], f"slope-{step}.json")
    file.write_text(json.dumps([step, slope]))
    report(step=step, checkpoint=str(file))


ray.init()
stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())  # After ray.init, which sets a handler of its own.
checkpoint = os.environ["NRL_CHECKPOINT"]
step, slope = json.loads(Path(checkpoint).read_text()) if checkpoint else (0, 0.0)
while step < STEPS and not stopping.is_set():
    step += 1
    slope -= 0.2 * ray.get(gradient.remote(slope, step))
    report(step=step, totalSteps=STEPS, metrics={"loss": (slope - 3) ** 2})
    if step % 10 == 0:
        save(step, slope)
save(step, slope)
print(f"The slope is {slope:.3f} after {step} steps")
