"""Episodes in real sandboxes, on bubblewrap. The engines are a scripted stand-in, but for the whole runs at the end."""

import json

import pytest

from tests.support.common import tiny_model, write_rows
from tests.support.sandboxes import bubblewrap_pool, install_bubblewrap
from tests.support.trainer import in_process
from tests.support.trainer.in_process import bits, column
from tests.support.trainer.workflow_bench import END, ON_GPUS, WorkflowBench, call

SANDBOX = {"size": 2, "timeoutSeconds": 1}
AGENT = """
import json, os, urllib.error, urllib.request

def ask(messages, key):
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(os.environ["URL"] + "/chat/completions", body, {"Authorization": "Bearer " + key})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

messages = [{"role": "user", "content": "first"}]
messages += [ask(messages, os.environ["KEY"]), {"role": "user", "content": "second"}]
print(ask(messages, os.environ["KEY"])["content"])
try:
    ask(messages, "another key")
except urllib.error.HTTPError as error:
    print(error.code)
"""


@pytest.fixture(scope="module")
def pool():
    with bubblewrap_pool(**SANDBOX) as pool:
        yield pool


def test_the_built_in_tools_share_a_sandbox_that_no_other_episode_has_used(pool):
    turns = [
        call("shell", command="ls; echo note > file"),
        call("python", code="print(open('file').read()); raise SystemExit(3)"),
        call("python", code="print('x' * 10000)"),
        call("shell", command=["ls"]),
        "done",
    ]

    def script(prompt):
        return turns[prompt.rpartition("question")[2].count("<tool_response>")] + END

    async def solve(episode):
        await episode.chat(tools=["shell", "python"])

    bench = WorkflowBench(solve, script, max_length=10000, changes={"sandbox": SANDBOX}, sandboxes=pool)
    (group,) = bench.groups(size=3)
    assert len(group.episodes) == 3
    for episode in group.episodes:
        listing, crash, long, wrong = (message["content"] for message in episode.messages if message["role"] == "tool")
        assert listing == "[no output]"
        assert crash == "note\n[exit code 3]"
        assert long == "x" * 2000 + "\n[6000 characters are left out]\n" + "x" * 2000
        assert wrong == "Error: TypeError: command must be a string"
        assert len(episode.samples) == 1


def test_a_command_that_times_out_is_a_result(pool):
    def solve(episode):
        episode.chat(tools=["shell"])

    script = [call("shell", command="echo begun; sleep 5") + END, f"done{END}"]
    episode = WorkflowBench(solve, script, changes={"sandbox": SANDBOX}, sandboxes=pool).episode()
    assert episode.messages[1]["content"].startswith("begun\n")
    assert episode.messages[1]["content"].endswith("[timed out]")


@pytest.mark.parametrize("hardware", [{}, ON_GPUS], ids=["lockstep", "free"])
def test_an_agent_in_the_sandbox_reaches_the_model_with_its_episodes_key_alone(pool, hardware):
    async def solve(episode):
        await episode.sandbox.write("agent.py", AGENT)
        variables = {"URL": await episode.sandbox.base_url, "KEY": episode.api_key}
        result = await episode.sandbox.run("python3 agent.py", timeout=60, env=variables)
        assert result.stdout == "fine\n401\n", result
        return 1

    bench = WorkflowBench(solve, changes={"sandbox": SANDBOX} | hardware, sandboxes=pool, retries=0)
    (group,) = bench.groups(size=3)
    assert group.rewards == [1, 1, 1]
    for episode in group.episodes:
        (sample,) = episode.samples
        assert bench.marked(sample).count(f"[fine{END}]") == 2


FLOWS = """
import pathlib

def twice(episode):
    first = episode.chat()
    episode.sandbox.write("first", first)
    size = int(episode.sandbox.run("wc -c < first").stdout)
    episode.chat(str(size))
    return {"score": sum(map(ord, first)) / 1000, "inItsFolder": pathlib.Path("rows.jsonl").exists()}

async def once(episode):
    return {"once": len(await episode.chat()) + 1}

def varied(completions, **_):
    return [sum(map(ord, text)) / 1000 for text in completions]
"""
MIXTURE = {
    "model": {"name": "model", "dtype": "float32"},
    "algorithm": {"groupSize": 2},
    "data": {
        "mixture": [
            {"name": "agent", "path": "rows.jsonl", "workflow": {"name": "mixed_flows:twice"}},
            {"name": "plain", "path": "rows.jsonl", "rewards": [{"name": "mixed_flows:varied"}]},
        ],
        "eval": [{"path": "rows.jsonl", "maxRows": 2, "workflow": {"name": "mixed_flows:once"}}],
        "maxPromptTokens": 16,
        "maxTokens": 48,
    },
    "sandbox": {"size": 2},
    "training": {"steps": 3, "batchSize": 4, "learningRate": 0.003},
    "rollout": {"engine": "transformers", "maxNewTokens": 6},
}


@pytest.mark.slow
def test_each_data_set_has_its_own_workflow_and_the_run_resumes_bit_for_bit(tmp_path):
    install_bubblewrap()
    tiny_model(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{number}+0?"} for number in range(8)])
    (tmp_path / "mixed_flows.py").write_text(FLOWS)
    whole = in_process.train(MIXTURE, tmp_path / "whole", tmp_path)
    assert column(whole, "replays") == [0, 0, 0]
    assert column(whole, "reward/inItsFolder") == [1, 1, 1]
    assert max(column(whole, "logprobGap")) < 1e-4
    assert all({"source/agent/reward", "source/plain/reward"} < row.keys() for row in whole.metrics())
    assert all(row["eval/test/reward/once"] >= 1 for row in whole.evaluations())
    lines = [line for file in (whole.path / "samples").iterdir() for line in file.read_text().splitlines()]
    turns_by_source = {(row["source"], len(row.get("messages", ()))) for row in map(json.loads, lines)}
    assert turns_by_source == {("agent", 3), ("plain", 0)}

    in_process.train(MIXTURE, tmp_path / "resumed", tmp_path, stop_after=1)
    assert bits(in_process.train(MIXTURE, tmp_path / "resumed", tmp_path)) == bits(whole)
