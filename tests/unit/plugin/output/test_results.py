"""Evaluations, reward parts, losses, projects and samples in the plugin. kubectl is a stand-in."""

import json
from types import SimpleNamespace

import pytest

from kubectl_nrl.launch.follow import follow
from nrl_api.status import Phase
from tests.support.plugin.stored_runs import THEN, StandIn

EVALUATIONS = [
    {"step": 0, "metrics": {"eval/test/replyTokens": 12, "eval/test/reward": 0.1, "eval/test/pass@4": 0.25}},
    {"step": 5, "metrics": {"eval/test/reward": 0.5, "eval/test/pass@4": 0.75, "eval/hard/reward": 0}},
]
TABLE = [
    "SET METRIC STEP 0 STEP 5",
    "test reward 0.1 0.5",
    "test pass@4 0.25 0.75",
    "test replyTokens 12 -",
    "hard reward - 0",
]
RL = {"step": 5, "metrics": {"loss": 0.01, "reward": 0.75, "reward/math": 0.5, "reward/\x1b[2J\nform": 0.25}}
SFT = {"step": 3, "totalSteps": 9, "metrics": {"loss": 1.5}, "curve": [2, 1.5], "curveOf": "loss"}
DOWN = {"type": "MonitorDown", "status": "True", "reason": "a", "message": "no answer", "lastTransitionTime": THEN}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = StandIn(tmp_path, monkeypatch)
    cluster.run("rl", spec={"project": "sums"}, progress=RL, evaluations=EVALUATIONS, conditions=[DOWN])
    cluster.run("sft", spec={"algorithm": {"name": "sft"}}, progress=SFT)
    cluster.run("measure", spec={"mode": "evaluate"}, progress={"step": 0}, evaluations=EVALUATIONS)
    return cluster


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_status_shows_what_each_kind_of_run_has(cluster, nrl):
    rl, sft, measure = ("\n".join(lines(nrl("status", name)[1])) for name in ("rl", "sft", "measure"))
    for expected in (
        "Project: sums",
        "Warning: no answer",
        "Reward parts\nmath 0.5\n\\x1b[2J form 0.25",
        "\n".join(TABLE),
    ):
        assert expected in rl
    assert "Loss, up to step 3" in sft
    assert "Reward" not in sft
    assert "\n".join(TABLE) in measure
    assert "Mode: evaluate" in measure
    assert "Step:" not in measure


def test_list_filters_by_project_and_has_the_columns_that_say_something(cluster, nrl):
    assert [line.split()[:6] for line in nrl("list")[1].splitlines()] == [
        ["NAME", "PROJECT", "PHASE", "STEP", "REWARD", "LOSS"],
        ["rl", "sums", "Succeeded", "5", "0.75", "-"],
        ["sft", "-", "Succeeded", "3/9", "-", "1.5"],
        ["measure", "-", "Succeeded", "-", "-", "-"],
    ]
    heading, row = lines(nrl("list", "--project", "sums")[1])
    assert heading == "NAME PROJECT PHASE STEP REWARD CHECKPOINT AGE MESSAGE"
    assert row.split()[0] == "rl"
    assert nrl("list", "--project=sums", "-o", "name")[1] == "rlrun.nrl.dev/rl\n"
    assert nrl("list", "--project=sum") == (0, "", "No runs of the project sum in this namespace.\n")


def followed(capsys, spec, *statuses):
    base = {"metadata": {"name": "demo", "generation": 1}, "spec": spec}
    seen = {"observedGeneration": 1}
    runs = [base | {"status": seen | {"phase": "Running"} | status} for status in statuses]
    follow(SimpleNamespace(watch=lambda _: runs), runs[0], Phase.SUCCEEDED)
    return lines(capsys.readouterr().out)


def test_following_tells_each_result_once_and_ends_with_the_table(capsys):
    warm_up = {"progress": SFT, "evaluations": EVALUATIONS[:1], "conditions": [DOWN]}
    end = warm_up | {"phase": "Succeeded", "progress": RL, "evaluations": EVALUATIONS}
    assert followed(capsys, {}, warm_up, warm_up, end) == [
        "step 3/9 loss 1.5",
        "Evaluation of step 0 on test: reward 0.1, pass@4 0.25",
        "Warning: no answer",
        "step 5 reward 0.750 (math 0.500, \\x1b[2J form 0.250)",
        "Evaluation of step 5 on test: reward 0.5, pass@4 0.75",
        "Evaluation of step 5 on hard: reward 0",
        "Reward parts at step 5",
        "math 0.5",
        "\\x1b[2J form 0.25",
        "Evaluations",
        *TABLE,
    ]
    assert followed(capsys, {"mode": "evaluate"}, {"phase": "Succeeded", "progress": {"step": 0}}) == []


@pytest.mark.integration
def test_samples_show_parts_sources_and_a_workflows_turns(cluster, nrl):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "1+1?"}]}]
    row = {"prompt": prompt, "completion": "2", "reward": 1.5, "answer": None, "source": "maths", "messages": turns}
    cluster.run().write_samples(1, [row | {"parts": {"math": 1, "a\nPrompt": 0.5}}])
    assert nrl("samples", "demo")[1].splitlines()[2:] == [
        "Prompt, from maths",
        "  │ user: [image] 1+1?",
        "Completion, reward 1.5 (math 1, a Prompt 0.5)",
        '  │ assistant: [calls add with {"a": 1}]',
        "  │ tool: 2",
    ]
    assert json.loads(nrl("samples", "demo", "-o", "json")[1])[0]["messages"] == turns
    assert "sft runs sft, which samples no completions" in nrl("samples", "sft")[2]
    assert "measure has stored no completions so far" in nrl("samples", "measure")[2]
