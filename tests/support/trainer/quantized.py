"""Tiny quantized checkpoints, laid out as those of DeepSeek, Qwen and GPT-OSS are."""

import json
import shutil

import torch
from safetensors.torch import save_file

from nrl_trainer.hub import weight_files
from tests.support.trainer import naive

BLOCK = [16, 8]  # Its sides differ, so that a mix-up of the axes shows.


def fp8_copy(path, folder, block=BLOCK):
    """Quantizes the projections of the model in `path`. Each block gets a scale of another size."""
    noise = torch.Generator().manual_seed(0)
    weights = dict(sorted(naive.stored(path).items()))
    for name, weight in list(weights.items()):
        if "proj" in name and weight.dim() > 1:
            rows, columns = weight.shape[-2:]
            grid = (*weight.shape[:-2], -(-rows // block[0]), -(-columns // block[1]))
            scales = 0.002 + 0.01 * torch.rand(grid, generator=noise)
            factors = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
            weights[name] = (weight / factors).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
    return save_copy(path, folder, weights, settings)


def mxfp4_copy(path, folder):
    """Gives the GPT-OSS in `path` random experts in MXFP4."""
    random_bytes = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    weights = dict(sorted(naive.stored(path).items()))
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), **random_bytes)
        weights[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), **random_bytes)
    return save_copy(path, folder, weights, {"quant_method": "mxfp4"})


def plain_copy(path, folder):
    """Saves a quantized model as nrl reads it. test_quantized_weights.py holds that against transformers."""
    with weight_files.opened(path) as files:
        return save_copy(path, folder, {name: files.read_whole(name).float() for name in files.shapes()}, None)


def save_copy(path, folder, weights, quantization):
    shutil.copytree(path, folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((path / "config.json").read_text())
    config.pop("quantization_config", None)
    if quantization:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder
