"""GRPO as the paper writes it, a sample at a time, on the stock transformers model. Uses none of the trainer's code."""

import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def load(path):
    is_multimodal = hasattr(AutoConfig.from_pretrained(path), "vision_config")
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model = auto_class.from_pretrained(path, attn_implementation="eager", dtype=torch.float32)
    if model.config.model_type == "nemotron_h":  # transformers has a lower limit, which vLLM and the release lack.
        for mixer in (module for module in model.modules() if hasattr(module, "time_step_limit")):
            mixer.time_step_limit = (0.0, torch.inf)
    return model


def logits(model, prompt, completion):
    return model(input_ids=torch.tensor([[*prompt, *completion]]), use_cache=False).logits[0, len(prompt) - 1 : -1]


def logprobs(model, prompt, completion, temperature):
    rows = logits(model, prompt, completion) / temperature
    return torch.stack([row.log_softmax(-1)[token] for row, token in zip(rows, completion, strict=True)])


def loss(model, groups, temperature, sampled=None, cap=None):
    """`groups` holds (prompt, completions, rewards). With `cap`, an engine gave each token the log-prob `sampled`."""
    terms = []
    for prompt, completions, rewards in groups:
        scores = torch.tensor(rewards, dtype=torch.float64)
        for completion, advantage in zip(completions, (scores - scores.mean()) / (scores.std() + 1e-4), strict=True):
            with torch.no_grad():
                old_logprobs = logprobs(model, prompt, completion, temperature)
            ratio = (logprobs(model, prompt, completion, temperature) - old_logprobs).exp()
            weight = torch.minimum((old_logprobs - sampled).exp(), torch.tensor(cap)) if cap else 1
            terms.append(-weight * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    return torch.cat(terms).mean()


def save(model, folder):
    """Saves a model as its family's released files are. For two families, transformers alone would not."""
    model.save_pretrained(folder)
    weights = {name: weight.clone() for name, weight in stored(folder).items()}
    if model.config.model_type == "qwen3_vl_moe":
        weights = {name: weight.mT.contiguous() if ".experts." in name else weight for name, weight in weights.items()}
    if model.config.model_type == "gemma3":
        tower = re.compile(r"^vision_tower\.(vision_model\.)?")
        weights = {tower.sub("vision_tower.vision_model.", name): weight for name, weight in weights.items()}
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def stored(folder):
    """A model's weights as its files hold them."""
    return {name: weight for file in Path(folder).glob("*.safetensors") for name, weight in load_file(file).items()}


def loss_and_gradients(path, *arguments, **options):
    """Returns the loss, and the gradients in the files' names and shapes, which they get by being saved as weights."""
    model = load(path)
    value = loss(model, *arguments, **options)
    value.backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for buffer in model.buffers():
        buffer.zero_()
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        return value.item(), {name: gradient.clone() for name, gradient in stored(folder).items()}


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).norm().item()
