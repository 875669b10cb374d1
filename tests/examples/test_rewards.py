"""The examples of several rewards and of a judge, on tiny models."""

import json
import re
import zlib

import pytest
import yaml
from transformers import AutoModelForCausalLM

from tests.support.common import outcome
from tests.support.example_launching import copy, launch
from tests.support.example_launching import samples as samples_of
from tests.support.judging import PROBES, tiny_judge, verdict

pytestmark = pytest.mark.slow
SMALL = (
    *("rollout.engine=transformers", "rollout.maxNewTokens=16"),
    *("training.steps=2", "training.batchSize=3", "algorithm.groupSize=4"),
)


def scored(folder, output, *settings):
    directory = launch(folder / "run.yaml", output, *SMALL, *settings)
    return directory, samples_of(directory)


def test_each_reward_has_its_curve_and_its_weight(project, tmp_path):
    directory, samples = scored(copy("rewards", project, tmp_path / "project"), tmp_path / "out")
    weights = {"exact": 1, "format": 0.5, "digits": 0.1, "apology": -1, "length": 0.2, "near": 1, "variety": 0.3}
    for row in directory.metrics():
        assert row["reward"] == pytest.approx(sum(weight * row[f"reward/{name}"] for name, weight in weights.items()))
        assert (row["rewardErrors"], row["reward/length"]) == (0, pytest.approx((row["replyTokens"] - 24) / 16))
    for sample in samples:
        text = sample["completion"]
        parts = sample["parts"]
        numbers = re.findall(r"\d{1,9}", text)
        assert (parts["near.numbers"], parts["digits"]) == (len(numbers), bool(numbers))
        assert parts["variety"] == len(zlib.compress(text.encode())) / (len(text) + 16)
    assert any(sample["parts"]["near"] for sample in samples)


def test_a_judge_scores_the_same_from_reward_pods_that_die_as_from_the_head(project, tmp_path):
    folder = copy("judge", project, tmp_path / "project")
    mark = tmp_path / "mark"
    judge = AutoModelForCausalLM.from_pretrained(tiny_judge(folder / "teacher"))
    (folder / "probes.py").write_text(PROBES)
    rewards = yaml.safe_load((folder / "run.yaml").read_text())["spec"]["rewards"]
    probes = [{"name": f"probes:{name}", "label": name} for name in ("lucky", "asks", "dies_once")]
    probes[-1]["args"] = {"mark": str(mark)}
    settings = (
        *(
            "auxiliaryModels[0].model=./teacher",
            "auxiliaryModels[0].maxNewTokens=1",
            "auxiliaryModels[0].dtype=float32",
        ),
        *("cluster.auxiliary.gpus=0", f"rewards={json.dumps([*rewards, *probes])}"),
    )
    mark.touch()
    apart, samples = scored(folder, tmp_path / "apart", *settings)
    assert "A reward process at 127.0.0.1 died" in apart.log(1).read_text()
    assert [row["rewardErrors"] for row in apart.metrics()] == [0, 0]

    rows = map(json.loads, (folder / "questions.jsonl").read_text().splitlines())
    points = {row["question"]: row["point"] for row in rows}
    for sample in samples:
        prompt = sample["prompt"]
        reply = sample["completion"]
        parts = sample["parts"]
        question = rewards[0]["prompt"].format(prompt=prompt, point=points[prompt], reply=reply)
        assert (parts["judge"], parts["asks"]) == (verdict(judge, question) / 10, verdict(judge, reply))
    assert len({sample["parts"]["judge"] for sample in samples}) > 1

    alone = ("cluster.rewards=null", "cluster.auxiliary=null", "auxiliaryModels[0].engine=transformers")
    together, samples = scored(folder, tmp_path / "together", *settings[:3], settings[-1], *alone)
    assert "reward process" not in together.log(1).read_text()
    assert outcome(together) == outcome(apart)
