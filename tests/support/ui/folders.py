"""Run directories that no trainer had to write."""

import math
import random

from nrl_api.storage.records import AttemptStart, RunRecord
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import spec

MARKUP = (
    "**bold** [link](http://127.0.0.1:1/a) ![picture](http://127.0.0.1:1/b) <img src=x onerror=alert(1)> :red[x] $a$"
)
OTHERS = ("rewardStd", "rewardErrors", "gradNorm", "learningRate", "rows", "tokens", "clipShare", "logprobGap")


def row(step, steps, chance):
    reward = 1 - math.exp(-4 * step / steps) + chance.gauss(0, 0.05)
    seconds = {f"{name}Seconds": mean + chance.random() for name, mean in (("generate", 6), ("score", 0), ("learn", 3))}
    rest = {
        name: chance.random()
        for name in ("loss", "kl", "entropy", "replyTokens", "reward/format", "staleness", "cutOffShare", *OTHERS)
    }
    return {
        "step": step,
        "reward": reward,
        "reward/math": reward,
        **rest,
        **seconds,
        "stepSeconds": sum(seconds.values()),
    }


def finished_run(folder, steps=20, name=None, text="four", **changes):
    directory = RunDirectory(folder)
    chance = random.Random(steps)
    record = {"versions": {}, "fingerprints": {}, "history": [AttemptStart(attempt=1, step=0)], "exported_step": steps}
    directory.write_record(
        RunRecord(format_version=1, name=name or folder.name, spec=spec(**changes).document(), **record)
    )
    directory.write_metrics(row(step, steps, chance) for step in range(1, steps + 1))
    directory.write_evaluations([{"step": step, "eval/test/reward": step / steps} for step in (0, steps)])
    directory.write_samples(
        steps, [{"prompt": "2+2?", "answer": "4", "completion": text, "reward": 1, "parts": {text: 1}}]
    )
    directory.log(1).parent.mkdir()
    directory.log(1).write_text(f"Step 1\n{text}\n")
    return directory
