"""The sizes of a model that its memory depends on."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nrl_trainer.models import architecture, lora, vision
from nrl_trainer.models.dimensions import AttentionShape, attention_shapes, experts_per_token


@dataclass(frozen=True)
class ModelShape:
    """A model's counts of parameters, and the widths that its activations have."""

    dense_per_layer: list[int]  # The parameters of each layer, without its experts'.
    experts_per_layer: list[int]  # The parameters of each layer's experts.
    outside_layers: int  # All other parameters, including a vision tower's. A tied head counts once.
    embedding: int  # The parameters of the input embedding.
    hidden_size: int
    attention: list[AttentionShape]  # Of the layers that have any.
    mlp_size: int  # With experts, that of all experts that a token goes to.
    max_length: int  # The tokens of the longest sample.
    lora_dimensions: dict[str, int]  # The inputs plus the outputs of each linear layer that LoRA can adapt.
    model_type: str
    experts_per_token: int = 0
    has_vision_tower: bool = False
    can_share_prompts: bool = True  # As far as its layers show. The train workers' trial decides.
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
        if isinstance(mlp_size, list):  # One for each layer.
            mlp_size = max(mlp_size)
        active_experts = experts_per_token(config) if experts else 0
        if experts:
            mlp_size = active_experts * getattr(config, "moe_intermediate_size", mlp_size)
        return cls(
            dense_per_layer=[dense[layer] for layer in sorted(dense)],
            experts_per_layer=[experts[layer] for layer in sorted(dense)],
            outside_layers=outside_layers,
            embedding=model.get_input_embeddings().weight.numel(),
            hidden_size=config.hidden_size,
            attention=attention_shapes(config),
            mlp_size=mlp_size,
            max_length=max_length,
            lora_dimensions={name: sum(layer.weight.shape) for name, layer in lora.adaptable_layers(model).items()},
            model_type=model.config.model_type,
            experts_per_token=active_experts,
            has_vision_tower=model.config.model_type in vision.FAMILIES,
            can_share_prompts=not (architecture.packing_obstacle(model) or architecture.recurrent_layers(model)),
        )

    def cache_per_token(self, tensor_parallel: int = 1) -> int:
        """The numbers that each worker of an engine caches for a token, in all layers."""
        return sum(layer.cache_per_token(tensor_parallel) for layer in self.attention)

    @property
    def num_layers(self) -> int:
        return len(self.dense_per_layer)

    @property
    def parameters(self) -> int:
        return self.outside_layers + sum(self.dense_per_layer) + sum(self.experts_per_layer)
