"""The count of FLOPs, against torch's own count on tiny models."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from nrl_api.spec.training import Lora
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.models.flops import ModelFlops, peak_flops
from nrl_trainer.models.lora import peft_config
from nrl_trainer.samples import Completion, Sample

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50, "pad_token_id": None}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma3_text": GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": GROUPED | EXPERTS | {"mlp_only_layers": [0]},
    "qwen2_moe": GROUPED | EXPERTS | {"shared_expert_intermediate_size": 40},
    "gpt2": {},
}
PROMPT = [3, 4, 5, 6, 7, 8]
WITH_A_TOOL = Sample(PROMPT, Completion([9, 10, 11, 12], [], loss_mask=[True, False, False, True]))
MICRO_BATCH = [Sample(PROMPT, Completion([20, 21], [])), WITH_A_TOOL, Sample([30, 31], Completion([32, 33, 34], []))]


def build(family):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()


def total(counter):
    """The FLOPs counted, less the product by which rotary embeddings make their angles."""
    by_module = counter.get_flop_counts()
    angles = sum(sum(counts.values()) for name, counts in by_module.items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - angles


def decode(model, tokens, cache):
    """Runs one token at a time, so that each query is multiplied by the keys that it sees and by no others."""
    embeddings = model.get_input_embeddings()(torch.tensor([tokens])).detach().requires_grad_()
    steps = [model.base_model(inputs_embeds=token, past_key_values=cache) for token in embeddings.split(1, dim=1)]
    return torch.cat([step.last_hidden_state[0] for step in steps])


def trained_logits(model, sample, cache, cached=0):
    inputs = [*sample.prompt, *sample.completion.tokens][cached:-1]
    hidden = decode(model, inputs, cache)[-len(sample.completion.tokens) :]
    loss_mask = torch.tensor(sample.completion.loss_mask or [True] * len(hidden))
    return model.get_output_embeddings()(hidden[loss_mask])


@pytest.mark.integration
@pytest.mark.parametrize("family", FAMILIES)
def test_a_forward_pass_is_what_torch_counts(family):
    model = build(family)
    with FlopCounterMode(display=False) as counter:
        for sample in MICRO_BATCH:
            trained_logits(model, sample, DynamicCache(config=model.config))
    assert ModelFlops.of(model.config).forward(MICRO_BATCH, shares_prompts=False) == total(counter)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_shared_prompt_counts_once(family):
    model = build(family).requires_grad_(False)
    cache = DynamicCache(config=model.config)
    with FlopCounterMode(display=False) as counter, torch.inference_mode():
        decode(model, PROMPT[:-1], cache)
        for sample in MICRO_BATCH[:2]:
            trained_logits(model, sample, copy.deepcopy(cache), cached=len(PROMPT) - 1)
    assert ModelFlops.of(model.config).forward(MICRO_BATCH[:2], shares_prompts=True) == total(counter)


@pytest.mark.parametrize("share", [False, True])
def test_it_counts_the_inputs_that_the_backends_compute(share):
    micro_batch = [*MICRO_BATCH, MICRO_BATCH[0]]  # Only neighbours share a prompt.
    one_weight = ModelFlops(layer_weights=1, output_weights=0, adapter_weights=0, attention_widths={})
    inputs = PackedBatch.of(micro_batch, share_prompts=share).inputs
    assert one_weight.forward(micro_batch, shares_prompts=share) == 2 * len(inputs)


@pytest.mark.integration
@pytest.mark.parametrize("lora", [None, Lora(rank=4), Lora(rank=2, targets=["q_proj", "down_proj"])])
def test_a_backward_pass_is_what_torch_counts(lora):
    from peft import inject_adapter_in_model

    model = build("llama")
    flops = ModelFlops.of(model.config, lora=lora)
    if lora:
        inject_adapter_in_model(peft_config(lora, model), model)
    with FlopCounterMode(display=False) as counter:
        logits = trained_logits(model, WITH_A_TOOL, DynamicCache(config=model.config))
        logits.sum().backward()
    assert flops.forward_and_backward([WITH_A_TOOL], shares_prompts=False) == total(counter)


def test_a_critic_has_one_output():
    config = build("llama").config
    policy = ModelFlops.of(config).forward([WITH_A_TOOL], shares_prompts=False)
    critic = ModelFlops.of(config, is_critic=True).forward([WITH_A_TOOL], shares_prompts=False)
    assert policy - critic == 2 * WITH_A_TOOL.completion.num_loss_tokens * config.hidden_size * (config.vocab_size - 1)


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989e12),
        ("NVIDIA H100 80GB HBM3", "float32", 67e12),
        ("NVIDIA H100 PCIe", "bfloat16", 756e12),
        ("NVIDIA H100 NVL", "bfloat16", 835e12),
        ("NVIDIA H200", "bfloat16", 989e12),
        ("NVIDIA A100-SXM4-80GB", "bfloat16", 312e12),
        ("NVIDIA A10", "bfloat16", 125e12),
        ("NVIDIA L40S", "bfloat16", 362e12),
        ("NVIDIA L4", "bfloat16", 121e12),
        ("Tesla T4", "bfloat16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bfloat16", None),
        ("NVIDIA RTX A1000", "bfloat16", None),
    ],
)
def test_the_peak_goes_by_whole_words_of_the_name(name, precision, expected):
    assert peak_flops(name, precision) == expected
