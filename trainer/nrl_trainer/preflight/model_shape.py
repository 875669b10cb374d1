"""The sizes of a model that its memory depends on."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nrl_trainer.models import lora, vision
from nrl_trainer.models.dimensions import head_size


@dataclass(frozen=True)
class ModelShape:
    """A model's counts of parameters, and the widths that its activations have."""

    dense_per_layer: list[int]  # The parameters of each layer, without its experts'.
    experts_per_layer: list[int]  # The parameters of each layer's experts.
    outside_layers: int  # All other parameters, including a vision tower's. A tied head counts once.
    embedding: int  # The parameters of the input embedding.
    hidden_size: int
    query_size: int  # Of all attention heads together.
    kv_heads: int
    head_size: int
    mlp_size: int  # With experts, that of all experts that a token goes to.
    max_length: int  # The tokens of the longest sample.
    lora_dimensions: dict[str, int]  # The inputs plus the outputs of each linear layer that LoRA can adapt.
    model_type: str
    experts_per_token: int = 0
    has_vision_tower: bool = False
    critic: "ModelShape | None" = None  # If the critic is another model.

    @classmethod
    def of(cls, model: Any, max_length: int) -> "ModelShape":
        """Measures a transformers model, which may be on the meta device."""
        config = model.config.get_text_config()
        dense = Counter[int]()
        experts = Counter[int]()
        outside_layers = 0
        decoder_parameters = set(model.get_decoder().parameters())
        for name, parameter in model.named_parameters():
            layer_match = re.search(r"\.(\d+)\.", name)
            if parameter not in decoder_parameters or not layer_match:
                outside_layers += parameter.numel()
            elif ".experts." in name:
                experts[int(layer_match[1])] += parameter.numel()
            else:
                dense[int(layer_match[1])] += parameter.numel()
        mlp_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        experts_per_token = 0
        if experts:
            experts_per_token = getattr(config, "num_experts_per_tok", 1)
            mlp_size = experts_per_token * getattr(config, "moe_intermediate_size", mlp_size)
        return cls(
            dense_per_layer=[dense[layer] for layer in sorted(dense)],
            experts_per_layer=[experts[layer] for layer in sorted(dense)],
            outside_layers=outside_layers,
            embedding=model.get_input_embeddings().weight.numel(),
            hidden_size=config.hidden_size,
            query_size=config.num_attention_heads * head_size(config),
            kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
            head_size=head_size(config),
            mlp_size=mlp_size,
            max_length=max_length,
            lora_dimensions={name: sum(layer.weight.shape) for name, layer in lora.adaptable_layers(model).items()},
            model_type=model.config.model_type,
            experts_per_token=experts_per_token,
            has_vision_tower=model.config.model_type in vision.FAMILIES,
        )

    @property
    def num_layers(self) -> int:
        return len(self.dense_per_layer)

    @property
    def parameters(self) -> int:
        return self.outside_layers + sum(self.dense_per_layer) + sum(self.experts_per_layer)
