"""A run of several turns, on real KubeRay."""

import json
import shutil

import pytest

from e2e.cluster.shell import WORKSPACE
from e2e.runs import PROJECT
from tests.support.tool_model import EXAMPLE, tool_model


@pytest.mark.slow
def test_the_calculator_example_learns_from_several_turns(new_run, tmp_path):
    model = tool_model(WORKSPACE / PROJECT / "tool-model")
    for path in [model, *model.iterdir()]:
        path.chmod(0o755)
    for name in ("calculator.py", "sums.jsonl"):
        shutil.copy(EXAMPLE / name, tmp_path)
    run = new_run(
        "calculator",
        model={"name": f"{PROJECT}/tool-model"},
        data={"train": {"path": "sums.jsonl"}, "systemPrompt": "End with the number.", "maxPromptTokens": 128},
        rewards=None,
        workflow={"name": "calculator:solve", "args": {"tool_bonus": 0.2}, "maxTurns": 4},
        algorithm={"groupSize": 8},
        training={"steps": 3, "learningRate": 0.001},
        rollout={"maxNewTokens": 12},
    )
    assert "step 3/3" in run.nrl("launch", "-f", run.file, "--follow")

    rows = run.directory.metrics()
    assert [row["logprobGap"] < 1e-4 and row["reward/tool"] > 0 for row in rows] == [True] * 3
    assert rows[0]["gradNorm"] > 0
    lines = [line for file in (run.directory.path / "samples").iterdir() for line in file.read_text().splitlines()]
    roles = [[message["role"] for message in json.loads(line)["messages"]] for line in lines]
    assert ["assistant", "tool", "assistant"] in roles
