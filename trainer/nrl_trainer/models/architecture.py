"""What a transformers model is made of, as far as that decides how it is loaded and run. A meta model will do."""

from typing import Any

from nrl_trainer.models import remote_code, vision

# Entries of a config's `layer_types`. The layers of the first set mix tokens by our attention or not at all.
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "moe", "mlp"}
_RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "hybrid"}


def is_multimodal(config: Any) -> bool:
    """Whether the config is that of a wrapper, which holds a causal language model beside towers for other inputs."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    wraps_a_text_model = config.get_text_config() is not config
    return wraps_a_text_model and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def model_class(config: Any) -> Any:
    """Returns the class that has all weights of the config's model, or None unless that is a causal language model."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if config.is_encoder_decoder:
        return None
    if own_class := remote_code.model_class(config):
        return own_class
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if is_multimodal(config) else MODEL_FOR_CAUSAL_LM_MAPPING
    return classes.get(type(config), None)


def own_attention(config: Any) -> str | None:
    """Returns the `attn_implementation` with which transformers computes the model exactly. None is its default."""
    # That default is PyTorch's fused attention, which leaves a soft cap out.
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def decoder(model: Any) -> Any:
    """Returns the language model within a causal or multimodal model."""
    return model.get_decoder() if is_multimodal(model.config) else model.base_model


def without_unused_towers(model: Any) -> Any:
    """Removes the vision and audio towers of a multimodal model that is trained on text alone, and returns it."""
    from transformers import PreTrainedModel

    if not is_multimodal(model.config) or model.config.model_type in vision.FAMILIES:
        return model
    language_model = decoder(model)
    owners = [module for module in model.modules() if language_model in module.children()]
    for owner in owners:
        for name, child in owner.named_children():
            if isinstance(child, PreTrainedModel) and child is not language_model:
                setattr(owner, name, None)
    return model


def as_released(model: Any) -> Any:
    """Corrects where transformers computes another model than the one that was released, and returns it."""
    if model.config.model_type == "nemotron_h":  # It limits the time steps to those that it initializes them with.
        for mixer in recurrent_layers(model):
            mixer.time_step_limit = tuple(model.config.time_step_limit)
    return model


def recurrent_layers(model: Any) -> list[Any]:
    """Returns the layers that carry state along the tokens: gated delta nets, Mamba mixers and short convolutions.

    They share no class, but each has a causal convolution of its own.
    """
    from torch import nn

    return [
        module
        for module in decoder(model).modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def packing_obstacle(model: Any) -> str | None:
    """Returns why the model's samples cannot be packed, or None if that is worth a trial.

    A trial has few tokens, so this must rule out what shows only in long samples, as chunked or sparse attention does.
    In bfloat16 it is coarse, so this must also rule out layers that nothing keeps from mixing samples.
    """
    config = model.config.get_text_config()
    known_types = _ATTENTION_LAYER_TYPES | (_RECURRENT_LAYER_TYPES if recurrent_layers(model) else set())
    if unknown_types := sorted(set(getattr(config, "layer_types", None) or ()) - known_types):
        return f"it has layers of the type {unknown_types[0]}"
    if not decoder(model)._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if model._is_stateful and not recurrent_layers(model):
        return "it has recurrent layers of an unknown kind"
    if getattr(config, "attn_temperature_tuning", None):
        return "it scales its queries by their index in the sequence"
    return None
