"""Block-wise FP8 and MXFP4 checkpoints are read as transformers dequantizes them. Other quantizations are refused."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from nrl_api.errors import UserError
from nrl_api.spec.rollout import Rollout
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.engines.transformers_engine import TransformersEngine
from nrl_trainer.hub import weight_files
from tests.support.common import tiny_model
from tests.support.trainer import model_types, naive, quantized
from tests.support.trainer.checking import checked_inputs

FP8 = {"quant_method": "fp8", "weight_block_size": [4, 4]}
FP8_ONES = torch.ones(6, 5).to(torch.float8_e4m3fn)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    dense = tiny_model(folder / "dense", "qwen3")
    gpt_oss = tiny_model(folder / "gpt_oss", "gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    return {
        "dense": quantized.fp8_copy(dense, folder / "dense-fp8"),
        "experts": quantized.fp8_copy(model_types.build(folder, "deepseek_v3"), folder / "experts-fp8", [8, 4]),
        "partial blocks": quantized.fp8_copy(dense, folder / "partial-fp8", [24, 40]),
        "mxfp4": quantized.mxfp4_copy(gpt_oss, folder / "mxfp4"),
    }


@pytest.mark.integration
@pytest.mark.parametrize("name", ["dense", "experts", "mxfp4"])
def test_the_transformers_engine_has_the_numbers_that_transformers_dequantizes(checkpoints, name):
    path = checkpoints[name]
    settings = Mxfp4Config(dequantize=True) if name == "mxfp4" else FineGrainedFP8Config(dequantize=True)
    expected = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, quantization_config=settings)
    engine = TransformersEngine(EngineConfig(str(path), "bfloat16", False, False, Rollout(), 128, [1], 1, False))
    torch.testing.assert_close(engine._model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_partial_block_has_a_scale_of_its_own(checkpoints, tmp_path):
    """transformers would take the block's size to be 3 by 2.5."""
    weights = {"w": FP8_ONES, "w_scale_inv": torch.tensor([[1.0, 2.0], [3.0, 4.0]])}
    with weight_files.opened(quantized.save_copy(checkpoints["dense"], tmp_path / "model", weights, FP8)) as files:
        assert files.shapes() == {"w": (6, 5)}
        assert files.read_whole("w").tolist() == 4 * [[1, 1, 1, 1, 2]] + 2 * [[3, 3, 3, 3, 4]]


@pytest.mark.parametrize("name", ["partial blocks", "mxfp4"])
def test_any_slice_is_that_of_the_whole_weight(checkpoints, monkeypatch, name):
    generator = random.Random(0)
    with weight_files.opened(checkpoints[name]) as files:
        whole = {weight: files.read_whole(weight) for weight in files.shapes()}
        monkeypatch.setattr(weight_files, "_NUMBERS_AT_ONCE", 500)
        for weight, shape in 5 * sorted(files.shapes().items()):
            slices = tuple(slice(*sorted(generator.sample(range(size + 1), 2))) for size in shape)
            assert files.read(weight, slices).equal(whole[weight][slices]), (weight, slices)


@pytest.mark.integration
def test_the_preflight_reads_headers_on_the_hub_and_the_export_is_plain(hub, checkpoints, tmp_path):
    hub.push_folder("models/org/fp8", checkpoints["dense"])
    inputs = checked_inputs(model={"name": "org/fp8"}, weights=False)
    assert "model.safetensors" not in hub.downloads
    inputs.model.save_all_but_weights(tmp_path / "export", "bfloat16")
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({"w": FP8_ONES, "w.scale": torch.ones(2, 2)}, "says fp8, but no tensor's name ends with _scale_inv"),
        ({"w": FP8_ONES, "w_scale_inv": torch.ones(2, 1)}, r"do not have the shapes of fp8 in blocks of \[4, 4\]"),
        ({"w": FP8_ONES.float(), "w_scale_inv": torch.ones(2, 2)}, "w is of the type F32, but has scales"),
        ({"w": FP8_ONES, "w_scale_inv": torch.ones(2, 2), "v": FP8_ONES.clone()}, "v is .* but has no scales"),
    ],
)
def test_files_that_contradict_their_config_are_refused(checkpoints, tmp_path, weights, words):
    path = quantized.save_copy(checkpoints["dense"], tmp_path / "model", weights, FP8)
    with pytest.raises(UserError, match=words), weight_files.opened(path):
        pass


@pytest.mark.integration
@pytest.mark.parametrize(("method", "words"), [("awq", "awq"), ("fp8", "fp8 without blocks")])
def test_another_quantization_is_refused_by_name_but_not_for_a_judge(checkpoints, tmp_path, method, words):
    source = checkpoints["dense"]
    path = str(quantized.save_copy(source, tmp_path / "model", naive.stored(source), {"quant_method": method}))
    with pytest.raises(UserError, match=f"^spec.model.name: its weights are quantized with {words}, and [^;]*;[^;]*$"):
        checked_inputs(model={"name": path})
    judge = {"name": "judge", "model": path, "engine": "transformers", "maxNewTokens": 4}
    rewards = [{"name": "judge", "prompt": "{reply}"}]
    assert checked_inputs(model={"name": str(source)}, auxiliaryModels=[judge], rewards=rewards).scorer


@pytest.mark.slow
def test_vllm_cannot_be_given_another_loader(checkpoints):
    rollout = {"engine": "vllm", "engineArgs": {"load_format": "runai_streamer"}}
    with pytest.raises(UserError, match="load_format: nrl reads a quantized model's weights itself"):
        checked_inputs(model={"name": str(checkpoints["dense"])}, rollout=rollout)
