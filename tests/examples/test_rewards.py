"""The examples of several rewards and of a judge, on tiny models."""

import json
import re
import zlib

import pytest
import yaml
from transformers import AutoModelForCausalLM

from tests.support.common import outcome
from tests.support.example_launching import copy_example, launch, samples
from tests.support.judging import PROBES, tiny_judge, verdict

pytestmark = pytest.mark.slow
SMALL = (
    *("rollout.engine=transformers", "rollout.maxNewTokens=16"),
    *("training.steps=2", "training.batchSize=3", "algorithm.groupSize=4"),
)


def scored(folder, output, *settings):
    directory = launch(folder / "run.yaml", output, *SMALL, *settings)
    return directory, samples(directory)


def test_each_reward_has_its_curve_and_its_weight(project, tmp_path):
    directory, records = scored(copy_example("rewards", project, tmp_path / "project"), tmp_path / "out")
    weights = {"exact": 1, "format": 0.5, "digits": 0.1, "apology": -1, "length": 0.2, "near": 1, "variety": 0.3}
    for row in directory.metrics():
        assert row["reward"] == pytest.approx(sum(weight * row[f"reward/{name}"] for name, weight in weights.items()))
        assert row["rewardErrors"] == 0
        assert row["reward/length"] == pytest.approx((row["replyTokens"] - 24) / 16)
    for sample in records:
        text = sample["completion"]
        parts = sample["parts"]
        numbers = re.findall(r"\d{1,9}", text)
        assert parts["near.numbers"] == len(numbers)
        assert parts["digits"] == bool(numbers)
        assert parts["variety"] == len(zlib.compress(text.encode())) / (len(text) + 16)
    assert any(sample["parts"]["near"] for sample in records)


def test_a_judge_scores_the_same_from_reward_pods_that_die_as_from_the_head(project, tmp_path):
    folder = copy_example("judge", project, tmp_path / "project")
    mark = tmp_path / "mark"
    judge = AutoModelForCausalLM.from_pretrained(tiny_judge(folder / "teacher"))
    (folder / "probes.py").write_text(PROBES)
    rewards = yaml.safe_load((folder / "run.yaml").read_text())["spec"]["rewards"]
    probes = [{"name": f"probes:{name}", "label": name} for name in ("lucky", "asks", "dies_once")]
    probes[-1]["args"] = {"mark": str(mark)}
    teacher = (
        "auxiliaryModels[0].model=./teacher",
        "auxiliaryModels[0].maxNewTokens=1",
        "auxiliaryModels[0].dtype=float32",
    )
    settings = (*teacher, f"rewards={json.dumps([*rewards, *probes])}")
    mark.touch()
    in_pods, records = scored(folder, tmp_path / "apart", *settings, "cluster.auxiliary.gpus=0")
    assert "A reward process at 127.0.0.1 died" in in_pods.log(1).read_text()
    assert [row["rewardErrors"] for row in in_pods.metrics()] == [0, 0]

    rows = map(json.loads, (folder / "questions.jsonl").read_text().splitlines())
    points = {row["question"]: row["point"] for row in rows}
    for sample in records:
        prompt = sample["prompt"]
        completion = sample["completion"]
        parts = sample["parts"]
        question = rewards[0]["prompt"].format(prompt=prompt, point=points[prompt], reply=completion)
        assert parts["judge"] == verdict(judge, question) / 10
        assert parts["asks"] == verdict(judge, completion)
    assert len({sample["parts"]["judge"] for sample in records}) > 1

    alone = ("cluster.rewards=null", "cluster.auxiliary=null", "auxiliaryModels[0].engine=transformers")
    in_head, records = scored(folder, tmp_path / "together", *settings, *alone)
    assert "reward process" not in in_head.log(1).read_text()
    assert outcome(in_head) == outcome(in_pods)
