"""One experiment as one run: stages that wait for each other, changes in place, and what is left afterwards."""

import json
import urllib.error
import urllib.request
from collections import Counter

import pytest

import nrl
from e2e.cluster.demo import on_host
from e2e.cluster.shell import KUBECONFIG, until
from e2e.runs import PROJECT
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import write_rows

pytestmark = pytest.mark.slow
EVALUATION_SET = [{"path": f"{PROJECT}/sums.jsonl"}]
REWARD = """
import time

def score(completions, **_):
    time.sleep({seconds})
    return [{bonus} + sum(letter in "aeiou" for letter in text) / 100 for text in completions]
"""


def ask(server, api_key):
    messages = [{"role": "user", "content": "3+3?"}]
    body = {"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 6}
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def greedy_answer(model_folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    messages = [{"role": "user", "content": "3+3?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(model_folder).generate(**prompt, max_new_tokens=6, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_an_experiment_from_one_script(new_run, tmp_path):
    write_rows(tmp_path / "demos.jsonl", [{"prompt": f"{n}+{n}?", "completion": f"it is {2 * n}"} for n in range(9)])
    reward_file = tmp_path / "mine.py"
    reward_file.write_text(REWARD.format(seconds=4, bonus=0))
    sft_manifest = new_run(
        "stage-1",
        algorithm={"name": "sft", "groupSize": None},
        data={"train": {"path": "demos.jsonl"}},
        rewards=None,
        rollout=None,
    )
    grpo_manifest = new_run(
        "stage-2",
        model={"name": None, "fromRun": {"name": sft_manifest.name, "checkpoint": "best"}},
        data={"eval": EVALUATION_SET},
        rewards=[{"name": "mine:score"}],
        training={"steps": 20},
        checkpoints={"everySteps": 10},
        keepClusterSeconds=120,
    )
    evaluation_name = new_run("stage-2-eval").name  # The fixture deletes it.
    client = nrl.Client(namespace="default", kubeconfig=str(KUBECONFIG))

    sft = client.launch(sft_manifest.file)
    grpo = client.launch(grpo_manifest.file)
    grpo_manifest.wait_for_message(f"Waiting for the run {sft.name} to succeed")
    assert grpo_manifest.objects("pods,rayclusters") == []
    (best_of_sft,) = (checkpoint.step for checkpoint in sft.wait(timeout=400).checkpoints if checkpoint.best)

    grpo_manifest.wait_for_step(2)
    directory = grpo.status().run_directory
    reward_file.write_text(REWARD.format(seconds=0, bonus=10))
    changes = grpo.resume({"training.learningRate": 0.001}, new_code=True)
    assert "training.learningRate: 0.003 -> 0.001" in changes
    grpo.wait(timeout=400)
    grpo.resume({"training.steps": 22})
    assert grpo.wait(timeout=400).run_directory == directory

    source = json.loads((on_host(directory) / "source.json").read_text())
    assert on_host(source["checkpoint"]) == sft_manifest.directory.checkpoints.folder(best_of_sft)
    metrics = grpo.metrics()
    assert metrics["step"] == list(range(1, 23))
    steps_before = metrics["learningRate"].index(0.001)
    assert 2 <= steps_before < 20
    assert metrics["learningRate"] == [0.003] * steps_before + [0.001] * (22 - steps_before)
    assert [reward >= 10 for reward in metrics["reward"]] == [step > steps_before for step in metrics["step"]]
    grpo_manifest.kubectl("patch", "rlrun", grpo.name, "--type=merge", '--patch={"spec": {"keepClusterSeconds": null}}')

    evaluation = grpo.evaluate(checkpoint="latest")
    assert evaluation.name == evaluation_name
    evaluation.wait(timeout=400)
    assert evaluation.evaluations()["eval/test/reward"] == grpo.evaluations()["eval/test/reward"][-1:]

    stored = grpo.rollouts(limit=10_000)
    assert Counter(stored["step"]) == dict.fromkeys(range(1, 23), len(stored) // 22)  # No resume has repeated a row.
    assert grpo.rollouts("worst", limit=10)["reward"] == sorted(stored["reward"])[:10]
    assert len(evaluation.rollouts()) == len(grpo.rollouts(evaluation=True, step=22)) > 0

    expected = greedy_answer(grpo.download(tmp_path / "best", checkpoint="best"))
    with grpo.serve() as server:
        assert ask(server, server.api_key) == expected
        with pytest.raises(urllib.error.HTTPError, match="401"):
            ask(server, "another-key")
    assert server.run_name not in [run.name for run in client.runs()]


def test_an_applied_edit_resumes_the_run_and_its_directory_outlives_it(new_run, tmp_path):
    from safetensors.torch import load_file

    run = new_run("edited", checkpoints={"keep": 9}, keepClusterSeconds=120).apply()
    run.wait_for_phase("Succeeded")
    directory = run.directory
    first_rows = directory.metrics()

    run.file.write_text(run.file.read_text().replace("steps: 4", "steps: 6"))
    run.apply().wait_for_step(6)
    run.wait_for_phase("Succeeded")
    assert run.directory.path == directory.path
    assert directory.metrics()[:4] == first_rows

    assert "stays as it is" in run.nrl("resume", run.name, "--step=2", code=1)
    run.nrl("resume", run.name, "--step=2", "--yes", "--set=training.steps=3", "--follow")
    assert [row["step"] for row in directory.metrics()] == [1, 2, 3]
    assert directory.metrics()[2]["reward"] == first_rows[2]["reward"]
    assert max(directory.checkpoints.scan()) == directory.exported_step() == 3

    run.nrl("delete", run.name)
    run.wait_until_pods_are_gone()
    gone = (directory.path.name, "--claim=nrl-workspace")
    assert "Step 3/3" in run.nrl("logs", *gone)
    assert json.loads(run.nrl("checkpoints", *gone, "-o", "json"))[0]["step"] == 3
    destination = f"/workspace/models/{directory.path.name}-step-3"
    assert f"to {destination}," in run.nrl("export", *gone, "--checkpoint=latest")
    exported, own = (load_file(folder / "model.safetensors") for folder in (on_host(destination), directory.model))
    assert all(weight.equal(own[name]) for name, weight in exported.items())
    assert exported.keys() == own.keys()
    assert "-export-" not in run.nrl("list")


def test_a_sweep_takes_turns_and_stops_its_loser(new_run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import time\n\ndef score(completions, penalty, **_):\n"
        "    time.sleep(penalty)\n"
        "    return [len(text) / 100 - penalty for text in completions]\n"
    )
    run = new_run(
        "turns",
        data={"eval": EVALUATION_SET},
        rewards=[{"name": "mine:score", "args": {"penalty": 0}}],
        training={"steps": 30},
        evaluation={"everySteps": 2},
        checkpoints={"everySteps": 30},
        sweep={"maxRunning": 1, "stopLosers": {"atSteps": [2]}},
    )
    selector = f"nrl.dev/sweep={run.name}"
    client = nrl.Client(namespace="default", kubeconfig=str(KUBECONFIG))
    try:
        winner, loser = client.sweep(run.file, {"rewards[0].args.penalty": [0, 2]})
        until("the second run to wait", lambda: "Waiting for its turn" in (loser.status().message or ""), 60)
        won = winner.wait(timeout=400)
        lost = loser.wait(timeout=400)
        assert (won.phase, lost.phase) == ("Succeeded", "Suspended")
        assert "in place 2 of 2" in lost.message
        assert lost.attempts[0].started_at >= won.attempts[-1].ended_at
        assert 2 <= RunDirectory(on_host(lost.run_directory)).checkpoints.complete()[0].step < 30
        assert [row["best"] >= 0 for row in client.compare(selector)] == [True, False]
        assert "BEST" in run.nrl("list", "-l", selector)
    finally:
        run.nrl("delete", "-l", selector)
    assert client.runs(selector) == []
