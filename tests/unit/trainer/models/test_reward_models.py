import pytest
from transformers import AutoConfig

from nrl_trainer.models import reward_models

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "vocab_size": 8, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("model_type", "words"),
    [("bert", "not one linear layer"), ("mamba", "both as a language model"), ("gemma3", "multimodal")],
)
def test_a_type_without_a_plain_head_cannot_be_a_reward_model(model_type, words):
    assert words in reward_models.obstacle(AutoConfig.for_model(model_type, **SMALL))


def test_a_token_that_ends_a_turn_is_not_exported_as_the_padding():
    config = AutoConfig.for_model("llama", **SMALL)
    assert reward_models.as_classifier(config, 3, stop_tokens=[2]).pad_token_id == 3
    assert reward_models.as_classifier(config, 2, stop_tokens=[2]).pad_token_id is None
