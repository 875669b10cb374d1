"""Weight files as the hub has them, and as accidents leave them."""

import os
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from nrl_api.errors import UserError
from nrl_trainer.hub import weight_files
from tests.support.common import tiny_model
from tests.support.trainer import naive
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.checking import checked_inputs

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def rewritten(folder, change):
    path = tiny_model(folder, "qwen3", tie_word_embeddings=True)
    weights = {name: weight.clone() for name, weight in naive.stored(path).items()}
    changed = {name: weight for name, weight in (weights | change(weights)).items() if weight is not None}
    save_file(changed, path / "model.safetensors", {"format": "pt"})
    return path


def check(path, backend="megatron"):
    return checked_inputs(model={"name": str(path)}, training={"backend": backend}).model


@pytest.mark.parity
def test_megatron_loads_shards_in_bfloat16(world, model, tmp_path):
    stock = naive.load(model("qwen3_moe")).to(torch.bfloat16)
    stock.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    expected = {name: weight.float() for name, weight in naive.stored(tmp_path).items()}
    torch.testing.assert_close(world.trainer(tmp_path, 2, "megatron", {"tensor": 2}).whole(), expected, rtol=0, atol=0)


def test_a_tied_head_may_be_stored_twice(tmp_path):
    assert check(rewritten(tmp_path, lambda weights: {HEAD: weights[EMBEDDING].clone()})).path == str(tmp_path)


@pytest.mark.parametrize(
    "change",
    [lambda weights: {HEAD: weights[EMBEDDING] + 1}, lambda weights: {HEAD: weights[EMBEDDING], EMBEDDING: None}],
    ids=["different", "alone"],
)
def test_a_head_that_is_tied_only_in_the_config_needs_fsdp(tmp_path, change):
    assert check(rewritten(tmp_path, change), "fsdp").path == str(tmp_path)
    with pytest.raises(UserError, match="mend tie_word_embeddings, or use fsdp"):
        check(tmp_path)


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
@pytest.mark.parametrize("weight", [None, torch.ones(3)], ids=["missing", "misshapen"])
def test_a_weight_that_the_files_lack_is_named(tmp_path, backend, weight):
    with pytest.raises(UserError, match=r"lack model.norm.weight in the shape \[64\]"):
        check(rewritten(tmp_path, lambda _: {"model.norm.weight": weight}), backend)


def test_a_download_that_was_cut_short_is_named(tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="missing or damaged"):
        check(tmp_path)
    file.rename(tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(UserError, match=r"neither model\.safetensors nor"):
        check(tmp_path)


def test_weights_that_only_their_owner_may_read_are_not_called_missing():
    uid = os.geteuid()
    with tempfile.TemporaryDirectory() as name:  # Unlike tmp_path, it has parents that another user may enter.
        file = Path(name, "model.safetensors")
        save_file({HEAD: torch.ones(1)}, file)
        file.chmod(0)
        file.parent.chmod(0o755)
        os.seteuid(uid or 65534)
        try:
            with (
                pytest.raises(UserError, match=f"user {uid or 65534} may not read {file}"),
                weight_files.opened(file.parent),
            ):
                pass
        finally:
            os.seteuid(uid)


def without_prefix(weights):
    return dict.fromkeys(weights) | {name.removeprefix("model."): weight for name, weight in weights.items()}


@pytest.mark.parity
@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (lambda weights: {HEAD: weights[EMBEDDING].clone()}, True),
        (lambda weights: {HEAD: weights[EMBEDDING].flip(0)}, False),
        (lambda weights: {HEAD: weights[EMBEDDING], EMBEDDING: None}, True),
        (without_prefix, True),
    ],
    ids=["head twice", "another head", "head alone", "a base model's names"],
)
def test_fsdp_reads_its_shards_from_any_files_that_transformers_reads(world, tmp_path, change, tied):
    path = rewritten(tmp_path, change)
    trainer = world.trainer(path, 2)
    batch = [weighted.sample for weighted in samples(groups())]
    actual = torch.tensor([value for row in trainer.train_group.compute_logprobs(batch, "policy") for value in row])
    stock = naive.load(path)
    expected = torch.cat(
        [naive.logprobs(stock, sample.prompt, sample.completion.tokens, TEMPERATURE) for sample in batch]
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert (HEAD not in trainer.whole()) == tied
