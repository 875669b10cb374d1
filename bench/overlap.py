"""Measures what keeps the devices busy: streaming rollouts beside steps that wait for theirs, and the delta sync."""

import random
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

from bench import trainers, work
from bench.measurement import Measurement
from nrl_trainer.rollout.workflows.session import Session

_STALENESS = 4
_TURNS = 4
_TOOL_SECONDS = 0.2
_SLOW_TOOL_SECONDS = 50 * _TOOL_SECONDS
_SLOW_SHARE = 0.08  # Of the calls of one turn.
_SLOW_TURN = 1
_WARM_UP_STEPS = _STALENESS + 1  # The first steps of a stream all begin at once.
_TIMED_STEPS = 20
_FINAL_STEPS = 5  # A final reward is the mean of so many.


def call_tools(episode: Session) -> float:
    """A workflow whose every turn waits for a tool, which in one of the turns is slow at random.

    On CPUs, a run without staleness takes each turn in lockstep. Slow calls in several turns would cost it more than
    they do on GPUs, and flatter the comparison.
    """
    rng = random.Random()
    for turn in range(_TURNS):
        episode.chat("The tool has ended." if turn else None)
        is_slow = turn == _SLOW_TURN and rng.random() < _SLOW_SHARE
        time.sleep(_SLOW_TOOL_SECONDS if is_slow else _TOOL_SECONDS)
    return rng.random()


def slow_tools() -> Iterator[Measurement]:
    last_timed_step = _WARM_UP_STEPS + _TIMED_STEPS
    # The last steps of a stream only empty it, so they do not count either.
    workload = replace(work.quickstart(seed=0), steps=last_timed_step + _STALENESS, new_tokens=4, until_reward=None)
    rates = {}
    with tempfile.TemporaryDirectory() as model_folder:
        _save_tiny_model(model_folder)
        for staleness in (_STALENESS, 0):
            changes = {
                "model": {"name": model_folder},
                "rewards": None,
                "workflow": {"name": "bench.overlap:call_tools", "concurrency": 256},
                "rollout": {"maxStaleness": staleness},
            }
            ends = trainers.run_nrl(workload, changes).step_ends
            rates[staleness] = 60 * _TIMED_STEPS / (ends[last_timed_step - 1] - ends[_WARM_UP_STEPS - 1])
    what = f"Episodes with a few slow tool calls, with maxStaleness: {_STALENESS}"
    yield Measurement(what, "steps/min", [rates[_STALENESS]], "without", [rates[0]], at_least=2.5)


def final_reward() -> Iterator[Measurement]:
    steps = 30
    rewards: dict[int, list[list[float]]] = {_STALENESS: [], 0: []}
    for seed in range(3):
        workload = replace(work.quickstart(seed), steps=steps, until_reward=None)
        for staleness, curves in rewards.items():
            curves.append(trainers.run_nrl(workload, {"rollout": {"maxStaleness": staleness}}).rewards)
    for end in (15, steps):  # The quickstart itself has 15 steps.
        stale, exact = ([mean(curve[end - _FINAL_STEPS : end]) for curve in curves] for curves in rewards.values())
        what = f"The quickstart's reward after {end} steps, with maxStaleness: {_STALENESS}"
        yield Measurement(what, "", stale, "without", exact, at_least=0.95)


def delta_sync() -> Iterator[Measurement]:
    workload = replace(work.stories(1), memory_after_step=None)
    changes = {"model": {"dtype": "bfloat16"}, "cluster": {"rollout": {}}, "rollout": {"weightSync": {"delta": True}}}
    log = "".join(trainers.run_nrl(workload, changes).log)
    trial = re.search(r"([\d.]+)% of the bytes, in ([\d.]+) s instead of ([\d.]+) s", log)
    if not trial:
        raise SystemExit(f"{log}\nerror: the run sent no patches")
    percent, delta_seconds, whole_seconds = map(float, trial.groups())
    yield Measurement("A sync after one bfloat16 step, as a share of the model's bytes", "%", [percent], at_most=10)
    yield Measurement("Its time, over gloo on loopback", "s", [delta_seconds], "whole", [whole_seconds])


def _save_tiny_model(folder: str) -> None:
    """Saves a random model that takes little of the two cores, on which the trainer and the engine cannot overlap."""
    import transformers  # The workflow's workers import this module, and need none of it.

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.from_pretrained(work.MODEL, num_hidden_layers=2, head_dim=32, **sizes)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(work.MODEL).save_pretrained(folder)
