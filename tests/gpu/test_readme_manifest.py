"""The README's manifest through `launch --local`, with FSDP2 and a colocated vLLM on one simulated GPU."""

import os
import re
import subprocess
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from nrl_api.storage.run_directory import RunDirectory
from tests import simulated_gpu
from tests.support.common import CHECKOUT, PLUGIN, SHARED_DATA, tiny_model
from tests.support.trainer import naive

GSM8K = SHARED_DATA / "gsm8k"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not GSM8K.is_dir(), reason="needs the data in ../shared/data")]

STEPS = 3
STEPS_AFTER_RESUMING = 5
SMALL_GPU_MIB = 8192  # Too small for the fixed costs that the plan counts for a trainer and an engine together.
CHANGES = [
    "model.name=./model",
    f"data.train={{path: '{GSM8K}', subset: null}}",
    "training.batchSize=2",
    "rollout.maxNewTokens=8",
    # A random model earns nothing from `math`, and so would have no gradient.
    "rewards=[{name: math}, {name: 'letters:share_of_letters'}]",
    # With the default, one step's weights would be too like the last's for `logprobGap` to show a missed sync.
    "training.learningRate=0.003",
]
# The driver calls a reward once a step, which makes it the place to read the machine's counter.
REWARD = """
from tests.simulated_gpu.counters import machine_bytes_to_host

def share_of_letters(completions, **_):
    print(f"{machine_bytes_to_host()} bytes have gone to the host", flush=True)
    return [sum(map(str.isalpha, text)) / 8 for text in completions]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    (manifest,) = re.findall(r"```yaml\n(apiVersion: nrl\.dev.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    (folder / "run.yaml").write_text(manifest)
    (folder / "letters.py").write_text(REWARD)
    # GSM8K's questions are long for a tokenizer of single characters.
    tiny_model(folder / "model", "qwen2", tie_word_embeddings=True, max_position_embeddings=2048)
    return folder


def launch(project, output, steps, memory_mib=simulated_gpu.H100_MEMORY_MIB):
    """One attempt, on a machine of its own."""
    settings = [f"--set={change}" for change in (*CHANGES, f"training.steps={steps}")]
    command = [PLUGIN, "launch", "-f", project / "run.yaml", "--local", "--output", output, *settings]
    variables = {"HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "INFO"}  # At that level vLLM logs each sleep.
    environment = os.environ | simulated_gpu.environment(gpus=1, memory_mib=memory_mib) | variables
    process = subprocess.run(command, cwd="/", env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr

    directory = RunDirectory(output)
    log = directory.log(directory.next_attempt() - 1).read_text()
    totals = map(int, re.findall(r"(\d+) bytes have gone to the host", log))
    return SimpleNamespace(
        log=log,
        metrics=directory.metrics(),
        checkpoints=[checkpoint.step for checkpoint in directory.checkpoints.complete()],
        exported_step=directory.exported_step(),
        exported=AutoModelForCausalLM.from_pretrained(directory.model, dtype=torch.float32).state_dict(),
        bytes_to_host_by_step=[after - before for before, after in pairwise(totals)],
        sleeps=log.count("to fall asleep"),
    )


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def first(project, output):
    return launch(project, output, STEPS)


@pytest.fixture(scope="module")
def resumed(project, output, first):
    return launch(project, output, STEPS_AFTER_RESUMING)


@pytest.fixture(scope="module")
def on_a_small_gpu(project, tmp_path_factory):
    return launch(project, tmp_path_factory.mktemp("small"), STEPS_AFTER_RESUMING, SMALL_GPU_MIB)


@pytest.fixture(scope="module")
def pretrained(project):
    return naive.load(project / "model")


def column(attempt, name):
    return [row[name] for row in attempt.metrics]


def test_it_trains_saves_and_exports(first, pretrained):
    assert "fsdp computes in bfloat16 and vllm generates; weights go by ipc" in first.log
    assert column(first, "step") == [1, 2, 3]
    assert first.checkpoints == [STEPS]
    assert first.exported_step == STEPS
    for name, weight in pretrained.state_dict().items():
        assert 0.003 < (first.exported[name] - weight).abs().max() < 0.02, name  # Adam moves about `lr` a step.


def test_it_resumes(first, resumed):
    assert f"Resuming from the checkpoint of step {STEPS}" in resumed.log
    assert resumed.metrics[:STEPS] == first.metrics
    assert column(resumed, "step") == [1, 2, 3, 4, 5]
    assert resumed.exported_step == STEPS_AFTER_RESUMING


def test_the_engine_samples_with_the_trainers_weights(resumed):
    assert max(column(resumed, "logprobGap")) < 0.02


def test_each_step_reports_its_speed(first, pretrained):
    """The MFU is about that of 6 FLOPs for each parameter and token. Prompts are shared, and attention adds some."""
    for row in first.metrics:
        assert row["tokensPerSecondPerGpu"] == pytest.approx(row["tokens"] / row["stepSeconds"])
        roughly = 6 * pretrained.num_parameters() * row["tokens"] / row["learnSeconds"] / 989e12
        assert roughly / 10 < row["mfu"] < 3 * roughly


def test_on_an_h100_nothing_is_offloaded(first, pretrained):
    assert "The trainer stays on the GPUs" in first.log
    assert first.sleeps == 0
    assert len(first.bytes_to_host_by_step) == STEPS - 1
    assert max(first.bytes_to_host_by_step) < 0.2 * pretrained.num_parameters()


def test_on_a_small_gpu_the_trainer_and_the_engine_alternate(on_a_small_gpu, pretrained):
    assert "The trainer is offloaded" in on_a_small_gpu.log
    assert on_a_small_gpu.sleeps >= STEPS_AFTER_RESUMING
    trainer_bytes = 12 * pretrained.num_parameters()  # Float32 weights and Adam's two moments.
    engine_bytes = 2 * 2**20  # As it sleeps, vLLM keeps a copy of the block that holds its model runner's state.
    assert min(on_a_small_gpu.bytes_to_host_by_step) >= trainer_bytes + engine_bytes


def test_neither_offloading_nor_resuming_changes_the_result(resumed, on_a_small_gpu):
    """Unlike a real GPU's kernels, the simulated ones are deterministic."""
    for name in ("reward", "loss", "gradNorm", "logprobGap"):
        assert column(on_a_small_gpu, name) == column(resumed, name), name
    torch.testing.assert_close(on_a_small_gpu.exported, resumed.exported, rtol=0, atol=0)
