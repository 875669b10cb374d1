"""Without a claim, the head checks a model's weights without downloading them. The hub is a stand-in on loopback."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save

from nrl_api.spec.pods import READ_ONLY_CACHE_VARIABLE
from nrl_trainer.models import pretrained
from nrl_trainer.preflight import disk
from tests.support.common import spec, tiny_model
from tests.support.trainer import naive
from tests.support.trainer.checking import checked_inputs, refused

MODEL = {"name": "org/tiny"}
WEIGHTS = "model.safetensors"
JUDGED = {
    "auxiliaryModels": [{"name": "judge", "model": "org/judge", "engine": "transformers", "maxNewTokens": 4}],
    "rewards": [{"name": "judge", "prompt": "{reply}"}],
}


def recorded_fingerprint(folder, sample_bytes):
    """The definition under which stored runs have theirs."""
    patterns = ("config.json", "generation_config.json", "tokenizer*", "chat_template.*", "model*.safetensors")
    digest = hashlib.sha256()
    for file in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        data = file.read_bytes()
        digest.update(data[:sample_bytes] + data[-sample_bytes:] if file.suffix == ".safetensors" else data)
    return digest.hexdigest()


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("sample_bytes", [1000, 2**22])
def test_the_fingerprint_is_that_of_the_downloaded_files(
    hub, project, tmp_path, monkeypatch, takes_ranges, sample_bytes
):
    shutil.copytree(project / "model", tmp_path / "sharded", ignore=shutil.ignore_patterns(WEIGHTS))
    naive.load(project / "model").save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    hub.push_folder("models/org/tiny", tmp_path / "sharded")
    hub.takes_ranges = takes_ranges
    monkeypatch.setattr(pretrained, "_END_BYTES", sample_bytes)
    expected = recorded_fingerprint(tmp_path / "sharded", sample_bytes)
    assert checked_inputs(model=MODEL, weights=False).fingerprints["model"] == expected
    assert checked_inputs(model=MODEL).fingerprints["model"] == expected


def test_no_weights_of_a_policy_a_critic_or_a_judge_are_downloaded(hub, tmp_path):
    large = tiny_model(tmp_path / "large", intermediate_size=2**15)
    size = (large / WEIGHTS).stat().st_size
    for name in ("tiny", "critic", "judge"):
        hub.push_folder(f"models/org/{name}", large)
    inputs = checked_inputs(
        model=MODEL, algorithm={"name": "ppo", "critic": {"model": "org/critic"}}, weights=False, **JUDGED
    )
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert hub.bytes_sent < 2 * 2**23 + 2**20 < size
    assert inputs.disk_estimate.document() == {"trainer": "1Gi"}


def test_each_role_requests_disk_for_what_it_downloads():
    disaggregated = {"trainer": {"gpus": 1}, "rollout": {"gpus": 1}, "auxiliary": {"gpus": 1}}
    sizes = {"data": 2**30, "policy": 60 * 2**30, "critic": 19 * 2**30, "auxiliary": {"judge": 9 * 2**30}}
    assert disk.requests(spec(**JUDGED), **sizes).document() == {"head": "2Gi", "trainer": "97Gi"}
    expected = {"head": "2Gi", "trainer": "87Gi", "rollout": "66Gi", "auxiliary": "10Gi"}
    assert disk.requests(spec(cluster=disaggregated, **JUDGED), **sizes).document() == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda weights: save(weights | {"model.norm.weight": torch.ones(3)}),
            "lack model.norm.weight in the shape [64]",
        ),
        (lambda weights: save(weights)[:-1], "missing or damaged: model.safetensors: its size is not"),
        (lambda weights: b"version https://git-lfs", "missing or damaged: model.safetensors: its header is too long"),
        (lambda weights: b"", "missing or damaged"),
        (lambda weights: None, "has neither model.safetensors nor model.safetensors.index.json"),
    ],
)
def test_faults_in_the_weights_show_from_their_headers(hub, project, change, words):
    files = {file.name: file.read_bytes() for file in (project / "model").iterdir()}
    files[WEIGHTS] = change(load_file(project / "model" / WEIGHTS))
    hub.push("models/org/tiny", {name: data for name, data in files.items() if data is not None})
    result = refused(model=MODEL, weights=False)
    assert result.cause == "BadInput"
    assert words in result.message
    assert WEIGHTS not in hub.downloads


def test_a_read_only_cache_serves_the_models_that_it_has_complete(hub, project, tmp_path, monkeypatch):
    hub.push_folder("models/org/judge", project / "model")
    checked_inputs(model=MODEL)
    checked_inputs(model={"name": "org/judge"}, weights=False)
    site_cache = Path(constants.HF_HUB_CACHE)
    hub.use_here(tmp_path / "own-cache", monkeypatch)
    monkeypatch.setenv(READ_ONLY_CACHE_VARIABLE, str(site_cache))

    assert checked_inputs(model=MODEL, weights=False).disk_estimate.document() == {}
    inputs = checked_inputs(model=MODEL, **JUDGED)
    assert Path(inputs.model.path).is_relative_to(site_cache)
    assert Path(inputs.scorer.auxiliary_info["judge"].path).is_relative_to(tmp_path / "own-cache")
    newer = hub.push_folder("models/org/tiny", project / "model")
    assert checked_inputs(model=MODEL).model.commit == newer
