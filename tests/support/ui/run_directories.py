"""Run directories that no trainer had to write."""

import math
import random

from nrl_api.storage.records import AttemptStart, RunRecord
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import spec

MARKUP = (
    "**bold** [link](http://127.0.0.1:1/a) ![picture](http://127.0.0.1:1/b) <img src=x onerror=alert(1)> :red[x] $a$"
)
OTHER_METRICS = ("rewardStd", "rewardErrors", "gradNorm", "learningRate", "rows", "tokens", "clipShare", "logprobGap")


def metrics_row(step, steps, rng):
    reward = 1 - math.exp(-4 * step / steps) + rng.gauss(0, 0.05)
    seconds = {f"{name}Seconds": mean + rng.random() for name, mean in (("generate", 6), ("score", 0), ("learn", 3))}
    other_metrics = {
        name: rng.random()
        for name in (
            "loss",
            "kl",
            "entropy",
            "replyTokens",
            "reward/format",
            "staleness",
            "cutOffShare",
            *OTHER_METRICS,
        )
    }
    return {
        "step": step,
        "reward": reward,
        "reward/math": reward,
        **other_metrics,
        **seconds,
        "stepSeconds": sum(seconds.values()),
    }


def finished_run(folder, steps=20, name=None, text="four", **changes):
    directory = RunDirectory(folder)
    rng = random.Random(steps)
    record = {"versions": {}, "fingerprints": {}, "history": [AttemptStart(attempt=1, step=0)], "exported_step": steps}
    directory.write_record(
        RunRecord(format_version=1, name=name or folder.name, spec=spec(**changes).document(), **record)
    )
    directory.write_metrics(metrics_row(step, steps, rng) for step in range(1, steps + 1))
    directory.write_evaluations([{"step": step, "eval/test/reward": step / steps} for step in (0, steps)])
    directory.write_samples(
        steps, [{"prompt": "2+2?", "answer": "4", "completion": text, "reward": 1, "parts": {text: 1}}]
    )
    directory.log(1).parent.mkdir()
    directory.log(1).write_text(f"Step 1\n{text}\n")
    return directory
