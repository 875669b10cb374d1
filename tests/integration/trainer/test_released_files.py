"""Tiny models whose files are laid out as the released ones are, where that is not as transformers saves them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from nrl_trainer.models import pretrained
from tests.integration.trainer.test_loading import assert_the_trainer_computes
from tests.integration.trainer.test_model_engines import assert_the_engine_follows
from tests.support.common import spec
from tests.support.trainer import model_types, models, naive, quantized
from tests.support.trainer.batches import groups, samples

pytestmark = [pytest.mark.parity, pytest.mark.slow]


def with_weights(path, folder, change):
    copy = shutil.copytree(path, folder)
    weights = {name: weight.clone() for name, weight in change(naive.stored(path)).items()}
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return copy


def test_deepseek_v4_has_bare_names_and_its_own_name_for_scales(world, tmp_path):
    def as_released(weights):
        top_level = {"embed_tokens.weight": "embed.weight", "lm_head.weight": "head.weight"}
        bare = {name.removeprefix("model."): weight for name, weight in weights.items()}
        released = {top_level.get(name, name).replace("hc_head.hc_", "hc_head_"): bare[name] for name in bare}
        for name in [name for name in released if re.search(r"\.w[123]\.weight$", name)]:
            released[name.removesuffix("weight") + "scale"] = torch.full((1, 1), 2**-6)
            released[name] = (released[name] * 2**6).to(torch.float8_e4m3fn)
        return released

    saved = model_types.build(tmp_path, "deepseek_v4")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    path = quantized.save_copy(saved, tmp_path / "released", as_released(naive.stored(saved)), settings)
    assert {"embed.weight", "hc_head_fn", "layers.1.ffn.experts.0.w1.scale"} <= naive.stored(path).keys()
    reference = quantized.plain_copy(path, tmp_path / "reference")
    trainer = world.trainer(path, rollout={"engine": "transformers"}, training={"learningRate": 0.01})
    assert_the_trainer_computes(reference, trainer)
    assert_the_engine_follows(trainer, tmp_path / "sync")


def test_mistral_comes_in_its_own_format_too(world, tmp_path):
    import mistral_common

    path = shutil.copytree(model_types.build(tmp_path, "mistral3"), tmp_path / "released")
    shutil.copy(Path(mistral_common.__file__).parent / "data/tekken_240911.json", path / "tekken.json")
    sizes = {"dim": 64, "n_layers": 2, "head_dim": 32, "hidden_dim": 96, "n_heads": 2, "n_kv_heads": 1}
    (path / "params.json").write_text(json.dumps(sizes | {"norm_eps": 1e-6, "vocab_size": 64}))
    save_file({"tok_embeddings.weight": torch.zeros(64, 64)}, path / "consolidated.safetensors")
    assert pretrained.read_tokenizer(spec().model, str(path)).chat_template
    trainer = world.trainer(path, rollout={"engine": "vllm", "stop": ["zzz"]}, training={"learningRate": 0.01})
    assert_the_engine_follows(trainer, tmp_path / "sync")


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
@pytest.mark.parametrize(("name", "prefix"), [("glm4_moe", "model.layers.3."), ("qwen3_next", "mtp.")])
def test_layers_for_multi_token_prediction_stay_in_the_export(world, tmp_path, backend, name, prefix):
    extra = {f"{prefix}eh_proj.weight": torch.randn(4, 8)}
    path = with_weights(models.build(tmp_path, name), tmp_path / "released", lambda weights: weights | extra)
    world.trainer(path, backend=backend).train_group.export(tmp_path / "export")
    torch.testing.assert_close(naive.stored(tmp_path / "export"), naive.stored(path), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_a_router_is_frozen_under_a_wrappers_names_too(world, tmp_path, backend):
    def renamed(weights):
        return {re.sub(r"^model\.", "model.language_model.", name): weight for name, weight in weights.items()}

    path = with_weights(models.build(tmp_path, "qwen3_5_moe_text"), tmp_path / "released", renamed)
    trainer = world.trainer(path, backend=backend, training={"freezeRouter": True})
    before = trainer.whole()
    trainer.learn(samples(groups()))
    unchanged = {name for name, weight in trainer.whole().items() if weight.equal(before[name])}
    assert {name for name in unchanged if ".experts." not in name} == {
        f"model.language_model.layers.{layer}.mlp.gate.weight" for layer in range(2)
    }


def test_a_wrapper_that_is_trained_on_text_keeps_its_processors_files(tmp_path):
    path = shutil.copytree(model_types.build(tmp_path, "gemma4"), tmp_path / "released")
    files = {"processor_config.json": "{}", "preprocessor_config.json": '{"size": 1}'}
    for name, text in files.items():
        (path / name).write_text(text)
    tokenizer = pretrained.read_tokenizer(spec().model, str(path))
    pretrained.Pretrained(str(path), tokenizer, [1], 128, spec().model).save_all_but_weights(
        tmp_path / "out", "float32"
    )
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files
