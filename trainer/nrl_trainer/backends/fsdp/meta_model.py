"""A transformers model that holds no weights until it is sharded, so that each rank reads only its own shards."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from nrl_trainer.hub.weight_files import WeightFileReader
from nrl_trainer.models import architecture
from nrl_trainer.models.hf_mapping import has_two_layouts, stored_weights
from nrl_trainer.weights.shards import Shard, load_shards

# transformers reads these names of the released files, but does not give them back.
_DEEPSEEK_V4_NAMES = {
    "embed_tokens.weight": "embed.weight",
    **{f"hc_head.hc_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")},
}


def build(config: Any, files: WeightFileReader, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the model with its parameters on `meta` and its buffers on `device`.

    transformers loads it from empty tensors of the files' names and shapes. So it notes which of its renamings these
    files need, and `stored_weights` gives the names that they have.
    """
    attention = architecture.own_attention(config)
    empty = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in files.shapes().items()}
    model = architecture.model_class(config).from_pretrained(
        None, config=config, state_dict=empty, dtype=dtype, device_map="meta", attn_implementation=attention
    )
    model = architecture.as_released(architecture.without_unused_towers(model))
    _tie_if_stored_twice(model, files)
    _compute_buffers(model, device)
    return model


def fill(model: Any, files: WeightFileReader, shards: Iterable[Shard]) -> None:
    """Reads the shards from the files, in whichever name and layout those have for them."""
    load_shards(files, (_as_in_files(files, model, shard) for shard in shards))


def _as_in_files(files: WeightFileReader, model: Any, shard: Shard) -> Shard:
    shard = replace(shard, name=_name_in_files(files, model, shard))
    if has_two_layouts(model, shard.name) and not files.holds(shard.name, shard.global_shape):
        return shard.transposed()
    return shard


def _name_in_files(files: WeightFileReader, model: Any, shard: Shard) -> str:
    """The name under which the files hold a shard's weight.

    A base model's files lack a prefix. Of two tied weights, the files may hold only the output layer.
    """
    bare_name = shard.name.removeprefix(f"{model.base_model_prefix}.")
    for name in (shard.name, bare_name, _DEEPSEEK_V4_NAMES.get(bare_name, bare_name)):
        if name in files:
            return name
    heads = tuple(head for head, source in model.all_tied_weights_keys.items() if _same_layer(source, shard.name))
    return next((name for name in files.shapes() if name.endswith(heads)), shard.name)


def _same_layer(parameter: str, stored: str) -> bool:
    return parameter.split(".")[-2:] == stored.split(".")[-2:]


def _tie_if_stored_twice(model: Any, files: WeightFileReader) -> None:
    """Ties two weights that the files hold with equal values. transformers cannot tell that from empty tensors."""
    untied = {
        head: source
        for head, source in model.all_tied_weights_keys.items()
        if model.get_parameter(head) is not model.get_parameter(source)
    }
    names = {stored.source: stored.name for stored in stored_weights(model)} if untied else {}
    for head, source in untied.items():
        if names[head] in files and names[source] in files and files.equal(names[head], names[source]):
            owner, _, attribute = head.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(source))


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Fills the buffers that files do not hold, such as RoPE's frequencies, by having transformers initialize them."""
    owners = [module for module in model.modules() if any(True for _ in module.buffers(recurse=False))]
    for module in owners:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()
    for module in owners:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
