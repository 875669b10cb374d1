"""Tiny vision-language models with their processors, pictures for them, and the stock model's view of a sample."""

import io
import random
from functools import cache

import torch
import transformers
from PIL import Image

from tests.support.common import tiny_tokenizer
from tests.support.trainer import naive

# With neither experts nor recurrent layers.
DENSE_FAMILIES = ["qwen3_vl", "qwen2_5_vl", "qwen2_vl", "idefics3", "gemma3"]
FAMILIES = [*DENSE_FAMILIES, "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_IDEFICS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_GEMMA = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {
    "norm_topk_prob": True,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
}
PLACEHOLDER = len(tiny_tokenizer())
# As some real ones, it takes only content that is in parts.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def picture(seed, size=(24, 16), kind="PNG"):
    noise = Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))
    noise.save(file := io.BytesIO(), kind)
    return file.getvalue()


@cache
def build(folder, family):
    tokenizer = tiny_tokenizer(None)
    special_tokens, describe = {
        "idefics3": (_IDEFICS + _TILES, _idefics),
        "gemma3": (list(_GEMMA.values()), _gemma),
    }.get(family, (_QWEN, _qwen))
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 256}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1}
    text |= {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    processor, settings = describe(family, tokenizer, text)
    config = transformers.AutoConfig.for_model(family, image_token_id=PLACEHOLDER, initializer_range=0.1, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # It begins as zeros, with which all images would look the same.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    naive.save(model, folder / family)
    processor.save_pretrained(folder / family)
    return folder / family


def _qwen(family, tokenizer, text):
    patches = {"patch_size": 4, "temporal_patch_size": 2}
    sizes = {"merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1024}} | patches
    is_qwen3 = family.startswith("qwen3")
    video = transformers.Qwen3VLVideoProcessor if is_qwen3 else transformers.Qwen2VLVideoProcessor
    kind, tower = {
        "qwen2_vl": (transformers.Qwen2VLProcessor, {"embed_dim": 32, "hidden_size": 64}),
        "qwen2_5_vl": (transformers.Qwen2_5_VLProcessor, {"window_size": 16, "fullatt_block_indexes": [1]}),
        "qwen3_vl": (transformers.Qwen3VLProcessor, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
        "qwen3_5": (transformers.Qwen3VLProcessor, {"num_position_embeddings": 16}),
    }[family.removesuffix("_moe")]
    template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    processor = kind(transformers.Qwen2VLImageProcessor(**sizes), tokenizer, video(**sizes), chat_template=template)
    widths = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "initializer_range": 0.1}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    if is_qwen3:
        rope["mrope_interleaved"] = True
    if family.startswith("qwen3_5"):
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
        text = text | _DELTA_NET
    if family.endswith("_moe"):
        text = text | _EXPERTS
    if family == "qwen3_5_moe":
        text = text | {"shared_expert_intermediate_size": 32}
    return processor, {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": {"depth": 2, "num_heads": 2} | widths | patches | tower,
        "tie_word_embeddings": family == "qwen3_vl",
        **{
            f"{name}_token_id": PLACEHOLDER + offset
            for offset, name in enumerate(("video", "vision_start", "vision_end"), 1)
        },
    }


def _idefics(_, tokenizer, text):
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, 4, _TEMPLATE.replace("IMAGE", "<image>"))
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.1}
    return processor, {"text_config": text | {"model_type": "llama"}, "vision_config": tower, "pad_token_id": None}


def _gemma(_, tokenizer, text):
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # As in Gemma's own, a run of newlines is one token.
    tokenizer._set_model_specific_special_tokens(_GEMMA)
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    template = _TEMPLATE.replace("IMAGE", "<start_of_image>").replace(":{%", ":{{ '\\n' }}{%")
    processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4, "vision_use_head": False}
    layers = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, {
        "text_config": text | layers | {"vocab_size": len(tokenizer)},
        "vision_config": tower,
        "mm_tokens_per_image": 4,
        "boi_token_index": PLACEHOLDER + 1,
        "eoi_token_index": PLACEHOLDER + 2,
    }


class Stock:
    """transformers' own processor and forward pass, a sample at a time. Uses none of the trainer's code."""

    def __init__(self, path):
        kind = transformers.AutoModelForImageTextToText
        self.model = kind.from_pretrained(path, attn_implementation="eager", dtype=torch.float32)
        self.processor = transformers.AutoProcessor.from_pretrained(path)

    def prompt(self, images, text="what?"):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        rendered = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        return self.processed(rendered, images)["input_ids"][0].tolist()

    def processed(self, text, images):
        pictures = [Image.open(io.BytesIO(file)) for file in images] or None
        return self.processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")

    def logprobs(self, prompt, completion, images, temperature=1.0):
        """Runs the completion in a pass of its own, as `generate` does, so a placeholder in it is a plain token."""
        inputs = self.processed(self.processor.image_token * len(images), images) if images else {}
        pixels = {name: tensor for name, tensor in inputs.items() if name.startswith(("pixel", "image_grid"))}
        tokens = torch.tensor([prompt])
        self.model.model.rope_deltas = None
        if "image_grid_thw" in pixels:
            pixels["mm_token_type_ids"] = (tokens == PLACEHOLDER).int()
        if images and self.model.config.model_type == "gemma3":
            pixels["token_type_ids"] = (tokens == PLACEHOLDER).int()
        # A recurrent layer's cache overwrites a state that the backward pass needs, so that gets copies.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            first = self.model(input_ids=tokens, **pixels, use_cache=True)
            rest = self.model(
                input_ids=torch.tensor([completion]), past_key_values=first.past_key_values, use_cache=True
            )
        logits = torch.cat([first.logits[0, -1:], rest.logits[0, :-1]])
        return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]
