"""Reward models: language models whose output layer has given way to one that scores the last token.

They are stored as transformers' sequence classifiers with one label.
"""

import copy
from collections.abc import Collection
from typing import Any

import torch

from nrl_trainer.models import architecture

HEAD = "score.weight"


def classifier_class(config: Any) -> Any:
    """Returns transformers' sequence classifier for the config's type of model, or None if it has none."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)


def is_classifier(config: Any) -> bool:
    """Whether the config says that its model was saved as a sequence classifier."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def obstacle(config: Any) -> str | None:
    """Returns why a model of this type cannot be a reward model, or None if it can."""
    if architecture.is_multimodal(config):
        return f"{config.model_type} is multimodal"
    if not (classifier_class(config) and architecture.model_class(config)):
        return f"transformers does not have {config.model_type} both as a language model and as a sequence classifier"
    with torch.device("meta"):
        classifier = classifier_class(config)._from_config(copy.deepcopy(config))
    body = set(classifier.base_model.parameters())
    if [name for name, parameter in classifier.named_parameters() if parameter not in body] != [HEAD]:
        return f"the sequence classifier of {config.model_type} is not one linear layer on the last token"
    return None


def as_classifier(config: Any, pad_token: int | None, stop_tokens: Collection[int]) -> Any:
    """Returns the config of a reward model that has been trained from this one.

    transformers scores the last token that is no padding. So a token that may end a conversation is not named as the
    padding, and transformers then refuses a padded batch instead of scoring another token than was trained.
    """
    config = copy.deepcopy(config)
    config.architectures = [classifier_class(config).__name__]
    config.num_labels = 1
    config.pad_token_id = None if pad_token in stop_tokens else pad_token
    return config
