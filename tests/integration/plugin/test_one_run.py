"""One experiment on this machine: SFT, RL from it, changes in place, going back, an evaluation, exports and a server.

The tests share their runs, and each works on a copy of what it changes.
"""

import json
import os
import shutil
import signal
import subprocess
import urllib.error
import urllib.request

import pytest

from e2e.cluster.shell import until
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.serving.probe import is_serving
from tests.support.common import PLUGIN, flip_a_bit, outcome, tiny_run, write_manifest, write_rows
from tests.support.trainer import mock_hub

pytestmark = pytest.mark.slow
SFT = {"algorithm": {"name": "sft", "groupSize": None}, "rewards": None, "rollout": None, "storage": None}
LORA = {"lora": {"rank": 4}}


@pytest.fixture(scope="module")
def folder(project, tmp_path_factory):
    folder = shutil.copytree(project, tmp_path_factory.mktemp("experiment") / "project")
    write_rows(folder / "demos.jsonl", [{"prompt": f"{n}+{n}?", "completion": f"it is {2 * n}"} for n in range(9)])
    return folder


def plugin(*arguments, code=0):
    """Runs a verb from a folder that is not the project's, and returns all that it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [PLUGIN, *map(str, arguments)], cwd="/", env=environment, input="", capture_output=True, text=True, check=False
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


def train(folder, name, **changes):
    directory = RunDirectory(folder.parent / "runs" / name)
    file = write_manifest(folder / f"{name}.yaml", tiny_run(name, **changes))
    plugin("launch", "-f", file, "--local", "--output", directory.path)
    return directory


def from_run(name, checkpoint):
    return {"name": None, "fromRun": {"name": name, "checkpoint": checkpoint}}


def weights(folder):
    from safetensors.torch import load_file

    return {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


def assert_same_weights(folder, other, tolerance=0):
    import torch

    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=tolerance)
    assert weights(folder)


@pytest.fixture(scope="module")
def sft(folder):
    (folder / "mine.jinja").write_text(
        "{% for m in messages %}{{ m.role[:2] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}as:{% endif %}"
    )
    data = {"train": {"path": "demos.jsonl"}, "eval": [{"path": "demos.jsonl"}]}
    directory = train(folder, "sft", **SFT, data=data, model={"chatTemplate": "mine.jinja"})
    (folder / "mine.jinja").unlink()
    return directory


@pytest.fixture(scope="module")
def grpo(folder, sft):
    return train(
        folder,
        "grpo",
        model=from_run("sft", 2),
        algorithm={"kl": {"coefficient": 0.1}},
        data={"eval": [{"path": "sums.jsonl"}]},
        evaluation={"everySteps": 2},
        checkpoints={"keep": 9},
        env=[{"name": "REASON", "value": "a-secret-value"}],
        storage=None,
    )


@pytest.fixture(scope="module")
def adapter(folder, sft):
    data = {"train": {"path": "demos.jsonl"}, "eval": [{"path": "demos.jsonl"}]}
    return train(folder, "adapter", **SFT, data=data, model=from_run("sft", "latest") | LORA)


def test_rl_begins_with_the_chosen_checkpoint_and_its_template(nrl, sft, grpo, tmp_path):
    nrl("export", sft.path, "--checkpoint=2", "--to", tmp_path / "sft-2")
    nrl("export", grpo.path, "--checkpoint=0", "--to", tmp_path / "grpo-0")
    assert_same_weights(tmp_path / "grpo-0", tmp_path / "sft-2")
    assert grpo.metrics()[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert "as:" in (grpo.model / "chat_template.jinja").read_text()
    assert list((sft.path / ".nrl/holds").iterdir()) == []


def test_it_goes_on_with_changes_and_goes_back(nrl, folder, grpo, tmp_path):
    directory = RunDirectory(shutil.copytree(grpo.path, tmp_path / "grpo"))
    assert "has finished all of its 4 steps" in nrl("resume", directory.path, "--local")[2]
    graders = shutil.copytree(folder, tmp_path / "edited") / "graders.py"
    graders.write_text(graders.read_text().replace("/ 8 for", "/ 8 + 10 for"))
    changes = ("--set=training.steps=6", "--set=training.learningRate=0.001", "--new-code", "--project", graders.parent)
    assert "Changing training.learningRate: 0.003 -> 0.001" in plugin("resume", directory.path, "--local", *changes)
    rows = directory.metrics()
    assert rows[:4] == grpo.metrics()
    assert [(row["step"], row["learningRate"], row["reward"] >= 10) for row in rows[4:]] == [
        (5, 0.001, True),
        (6, 0.001, True),
    ]
    recorded = directory.record().history[-1].changes
    assert recorded.keys() == {"spec.training.steps", "spec.training.learningRate", "fingerprints.code"}
    assert directory.exported_step() == 6

    assert "stays as it is" in plugin("resume", directory.path, "--step=2", code=1)
    assert list(directory.checkpoints.scan()) == [6, 4, 2, 0]
    as_before = ("--set=training.steps=4", "--set=training.learningRate=0.003", "--new-code", "--project", folder)
    plugin("resume", directory.path, "--step=2", "--yes", *as_before)
    assert outcome(directory) == outcome(grpo)
    assert list(directory.checkpoints.scan()) == [4, 2, 0]
    assert [row["step"] for row in directory.evaluations()] == [0, 2, 4]
    files = (file for file in directory.path.rglob("*") if file.is_file() and "code" not in file.parts)
    assert [file for file in files if b"a-secret-value" in file.read_bytes()] == []


def test_a_damaged_checkpoint_to_go_back_to_costs_nothing(sft, folder, tmp_path):
    directory = RunDirectory(shutil.copytree(sft.path, tmp_path / "sft"))
    project = shutil.copytree(folder, tmp_path / "project")
    shutil.copy(sft.model / "chat_template.jinja", project / "mine.jinja")
    flip_a_bit(directory.checkpoints.folder(2))
    assert "step 2 is damaged" in plugin("resume", directory.path, "--step=2", "--yes", "--project", project, code=1)
    assert directory.metrics() == sft.metrics()
    assert [stored.step for stored in directory.checkpoints.complete()] == [4]
    assert directory.exported_step() == 4


def test_an_evaluation_repeats_the_runs_own(grpo):
    assert "Evaluated 3 checkpoints" in plugin("evaluate", grpo.path)
    assert RunDirectory(grpo.path.with_name("grpo-eval")).evaluations() == grpo.evaluations()


def test_an_adapter_begins_from_a_full_checkpoint_and_is_merged_as_in_the_runs_own_export(nrl, sft, adapter, tmp_path):
    assert_same_weights(adapter.base_model, sft.model)
    first_loss = adapter.evaluations()[0]["eval/test/loss"]
    assert first_loss == pytest.approx(sft.evaluations()[-1]["eval/test/loss"], rel=1e-5)
    assert nrl("export", adapter.path, "--checkpoint=latest", "--to", tmp_path / "merged")[0] == 0
    assert_same_weights(tmp_path / "merged", adapter.model, tolerance=1e-6)
    assert_same_weights(tmp_path / "merged/adapter", adapter.model / "adapter")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "merged", sft.model, tolerance=1e-6)


def test_an_export_in_several_files_loads(nrl, sft, tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("nrl_trainer.checkpointing.conversion._MAX_FILE_BYTES", 50_000)
    _, out, _ = nrl("export", sft.path, "--checkpoint=4", "--dtype=bfloat16", "--to", tmp_path / "model")
    assert out == f"Exported step 4 of sft to {tmp_path}/model, in bfloat16\n"
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 1
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    expected = AutoModelForCausalLM.from_pretrained(sft.model, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    assert "exists; choose a new place" in nrl("export", sft.path, "--to", tmp_path / "model")[2]


def test_a_damaged_checkpoint_is_not_exported(nrl, adapter, tmp_path):
    from nrl_api.storage import dcp_reader

    directory = RunDirectory(shutil.copytree(adapter.path, tmp_path / "run"))
    checkpoint = directory.checkpoints.folder(4)
    chunk = dcp_reader.list_weights((checkpoint / ".metadata").read_bytes())[0].chunks[0]
    data = bytearray((checkpoint / chunk.file).read_bytes())
    data[chunk.file_offset + chunk.length // 2] ^= 1
    (checkpoint / chunk.file).write_bytes(data)
    assert "is damaged" in nrl("export", directory.path, "--checkpoint=4", "--to", tmp_path / "model")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_push_to_the_hub(nrl, sft, tmp_path, monkeypatch):
    def push(repository, *flags):
        return nrl("export", sft.path, "--checkpoint=latest", "--hub", repository, *flags)

    with mock_hub.serving() as hub:
        hub.use_here(tmp_path, monkeypatch)
        assert "there is no token" in push("org/new")[2]
        monkeypatch.setenv("HF_TOKEN", "hf_read")
        assert "the token may not write to org/new" in push("org/new")[2]
        monkeypatch.setenv("HF_TOKEN", hub.write_token)
        assert push("org/new")[:2] == (0, "Exported step 4 of sft to the hub's org/new, in float32\n")
        assert hub.private == {"models/org/new"}
        for name, data in hub.files_of("models/org/new").items():
            (tmp_path / name).write_bytes(data)
        assert_same_weights(tmp_path, sft.model)

        hub.push("models/org/old", {"README.md": b"mine", "model-00001-of-00002.safetensors": b"stale"})
        assert "org/old is public; add --public" in push("org/old")[2]
        assert push("org/old", "--public")[0] == 0
        assert hub.files_of("models/org/old").keys() == {"README.md", *(file.name for file in sft.model.iterdir())}


def test_the_server_answers_as_the_checkpoint_does_and_only_with_its_key(sft):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    messages = [{"role": "user", "content": "3+3?"}]
    tokenizer = AutoTokenizer.from_pretrained(sft.model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(sft.model).generate(**prompt, max_new_tokens=6, do_sample=False)
    expected = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    command = [PLUGIN, "serve", sft.path, "--checkpoint=latest", "--", "--uvicorn-log-level=warning"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            url, key, model = (server.stdout.readline().strip().partition("=")[2] for _ in range(3))
            port = int(url.rpartition(":")[2].removesuffix("/v1"))
            until("the server", lambda: is_serving(port) or server.poll() is not None, 300)

            def ask(api_key):
                body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 6}
                headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
                request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    request, timeout=120
                ) as response:
                    return json.load(response)["choices"][0]["message"]["content"]

            assert ask(key) == expected != ""
            with pytest.raises(urllib.error.HTTPError, match="401"):
                ask("another-key")
        finally:
            os.killpg(server.pid, signal.SIGINT)
            server.communicate(timeout=60)
