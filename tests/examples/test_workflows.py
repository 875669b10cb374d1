"""The calculator example, on a tiny model and real engines."""

import json
import re
import shutil
from itertools import groupby

import pandas
import pytest

from nrl_trainer.buffers.serialization import decode_group
from tests.support.common import outcome
from tests.support.example_launching import launch
from tests.support.tool_model import EXAMPLE, tool_model

pytestmark = pytest.mark.slow
SMALL = (
    *("rollout.maxNewTokens=12", "buffer.kind=files"),
    *("training.steps=6", "training.batchSize=4", "training.learningRate=0.001"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("workflows") / "calculator")
    tool_model(folder / "model")
    return folder


def train(folder, manifest, output, *settings, **variables):
    return launch(folder / manifest, folder.parent / output, *SMALL, *settings, **variables)


def episodes(directory, step):
    rows = map(json.loads, (directory.path / f"buffer/steps/step-{step}.jsonl").read_text().splitlines())
    return [episode for row in rows if row["data"] for episode in decode_group(row["data"]).episodes]


def require_masked_results(directory, folder, step):
    """The loss mask leaves out each result of the tool, in the template's words, and nothing else."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    stored = episodes(directory, step)
    assert sum(any(message["role"] == "tool" for message in episode.messages) for episode in stored) > 5
    for episode in stored:
        (sample,) = episode.samples
        runs = groupby(zip(sample.completion.loss_mask, sample.completion.tokens, strict=True), lambda pair: pair[0])
        masked_text = "".join(tokenizer.decode([token for _, token in run]) for in_loss, run in runs if not in_loss)
        results = [message["content"] for message in episode.messages if message["role"] == "tool"]
        assert re.sub("</?s>|a:(?=</?s>|$)", "", masked_text) == "".join(f"t:{result}" for result in results)
    mean_tokens = sum(episode.num_loss_tokens for episode in stored) / len(stored)
    assert directory.metrics()[step - 1]["replyTokens"] == mean_tokens


@pytest.fixture(scope="module")
def finished(folder):
    return train(folder, "run.yaml", "whole")


def test_the_model_learns_to_use_the_tool_from_its_own_tokens_alone(folder, finished):
    rows = finished.metrics()
    assert max(row["logprobGap"] for row in rows) < 1e-4
    assert rows[-1]["reward/tool"] > rows[0]["reward/tool"] + 0.04
    assert all(row["reward"] == pytest.approx(row["reward/tool"] + row["reward/correct"]) for row in rows)
    require_masked_results(finished, folder, 1)


def test_a_resumed_run_is_the_same_bit_for_bit(folder, finished):
    train(folder, "run.yaml", "resumed", "training.steps=3")
    resumed = train(folder, "run.yaml", "resumed")
    assert outcome(resumed) == outcome(finished)
    assert episodes(resumed, 6) == episodes(finished, 6)


SLOW_LEARNING = """
import functools, time
from nrl_trainer.algorithms.advantages import group_normalized

@functools.wraps(group_normalized)
def advantage(**arguments):
    time.sleep(5)
    return group_normalized(**arguments)
"""


def test_an_agent_drives_the_model_through_the_endpoint_while_the_trainer_learns(folder):
    """The last step's episodes have the older weights only if they ran during the step before, which is made long."""
    (folder / "slow_learning.py").write_text(SLOW_LEARNING)
    settings = ["rollout.maxStaleness=1", "cluster.rollout={replicas: 1}", "training.steps=3"]
    settings.append("algorithm.advantage=slow_learning:advantage")
    directory = train(folder, "agent.yaml", "agent", *settings, "rewards=[{name: math}]")
    rows = directory.metrics()
    assert [row["staleness"] for row in rows] == [0, 1, 1]
    assert rows[0]["logprobGap"] < 1e-4
    assert all(row["gradNorm"] > 0 and {"reward/tool", "reward/math"} < row.keys() for row in rows)
    require_masked_results(directory, folder, 1)


def test_episodes_are_evaluated_in_the_background_with_the_weights_of_one_step(folder):
    held_out = "data.eval=[{name: held, path: sums.jsonl, maxRows: 6}]"
    settings = ["rollout.maxStaleness=2", "cluster.rollout={replicas: 1}", "evaluation={everySteps: 2, atStart: false}"]
    directory = train(folder, "agent.yaml", "evaluated", *settings, held_out)
    assert "Evaluating step 4 in the background" in directory.log(1).read_text()
    assert [row["step"] for row in directory.evaluations()] == [2, 4, 6]
    rows = pandas.read_parquet(directory.rollouts)
    evaluated = rows[rows["split"] == "eval"]
    assert list(evaluated["step"]) == list(evaluated["weight_version"]) == [2] * 6 + [4] * 6 + [6] * 6


CRASHING = """
import os, pathlib
import calculator

def solve(episode, answer):
    marker = pathlib.Path(os.environ["CRASH_MARKER"])
    result = calculator.solve(episode, answer, tool_bonus=0.2)
    if not marker.exists():
        marker.touch()
        os._exit(1)
    return result
"""


def test_several_workers_and_the_death_of_one_change_no_bit(folder, finished):
    (folder / "crashing.py").write_text(CRASHING)
    settings = ("workflow.name=crashing:solve", "workflow.args=null", "cluster.episodes={replicas: 2}")
    disturbed = train(folder, "run.yaml", "disturbed", *settings, CRASH_MARKER=str(folder.parent / "crashed"))
    assert disturbed.metrics()[0]["replays"] > 0
    assert episodes(disturbed, 6) == episodes(finished, 6)
