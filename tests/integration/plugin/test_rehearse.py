"""`rehearse`, given only the config and the tokenizer of a model too large for this machine."""

import shutil
import subprocess

import pytest
from transformers import AutoConfig

from tests.support.common import PLUGIN, tiny_run, tiny_tokenizer, write_manifest


def rehearse(project, folder, *settings, family="qwen3_moe"):
    shutil.copytree(project, folder, ignore=shutil.ignore_patterns("model"), dirs_exist_ok=True)
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder / "model")
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 8, "num_key_value_heads": 4, "num_experts": 16}
    AutoConfig.for_model(family, vocab_size=len(tokenizer), hidden_size=1024, **sizes).save_pretrained(folder / "model")
    training = {"backend": "megatron", "parallelism": {"tensor": 2, "expert": 2}, "batchSize": 64}
    cluster = {"trainer": {"replicas": 4, "gpus": 8}, "rollout": {"gpus": 8}}
    file = write_manifest(
        folder / "run.yaml", tiny_run(training=training, cluster=cluster, rollout={"maxStaleness": 1})
    )
    before = set(folder.iterdir())
    command = [PLUGIN, "rehearse", "-f", file, *(f"--set={setting}" for setting in settings)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert {path.name for path in set(folder.iterdir()) - before} <= {"__pycache__"}
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("qwen3_moe", "transformers"),
        *((family, "vllm") for family in ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_next")),
    ],
)
def test_a_layout_for_40_gpus_trains_on_two_cpu_ranks(project, tmp_path, family, engine):
    expert = 2 if family in ("qwen3_moe", "qwen3_next") else 1
    settings = f"rollout.engine={engine}", f"training.parallelism.expert={expert}"
    result = rehearse(project, tmp_path, *settings, family=family)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert f"Rehearsing on 2 CPU ranks, with tensor 2, pipeline 1, context 1, expert {expert}" in result.stdout
    assert "The rehearsal passed: 3 steps" in result.stdout


@pytest.mark.slow
def test_an_auxiliary_model_is_not_fetched(project, tmp_path):
    judged = (
        'rewards=[{name: judge, prompt: "{reply}"}]',
        "cluster.auxiliary={gpus: 4}",
        "auxiliaryModels=[{name: teacher, model: ./absent, tensorParallel: 4, engineArgs: {quantization: fp8}}]",
    )
    result = rehearse(project, tmp_path, *judged)
    assert "The rehearsal passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_an_auxiliary_model_that_no_reward_asks_is_refused_as_in_the_real_run(project, tmp_path):
    result = rehearse(
        project, tmp_path, "cluster.auxiliary={gpus: 1}", "auxiliaryModels=[{name: idle, model: ./absent}]"
    )
    assert result.returncode == 1, result.stdout + result.stderr
    assert "no reward asks idle" in result.stderr, result.stdout + result.stderr


def test_a_layout_that_does_not_fit_the_real_model_is_refused(project, tmp_path):
    result = rehearse(project, tmp_path, "training.parallelism.tensor=8")
    words = "spec.training.parallelism.tensor: 8 does not divide the model's 4 key-value heads; it may be 1, 2 or 4"
    assert (result.returncode, result.stderr) == (1, f"error: {words}\n")
