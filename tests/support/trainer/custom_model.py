"""A tiny model of a type that transformers does not know, whose folder has the code of its classes."""

import json

from tests.support.common import tiny_model

_CONFIG_CODE = """
from transformers import LlamaConfig


class ScaledConfig(LlamaConfig):
    model_type = "scaled"
    output_scale: float = 2.0
"""
_MODEL_CODE = """
from transformers import LlamaForCausalLM, LlamaModel

from .configuration_scaled import ScaledConfig


class ScaledModel(LlamaModel):
    config_class = ScaledConfig

    def forward(self, input_ids=None, position_ids=None, inputs_embeds=None, **options):
        options["return_dict"] = True
        output = super().forward(input_ids, position_ids=position_ids, inputs_embeds=inputs_embeds, **options)
        output.last_hidden_state = self.config.output_scale * output.last_hidden_state
        return output


class ScaledForCausalLM(LlamaForCausalLM):
    config_class = ScaledConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = ScaledModel(config)
        self.post_init()
"""
_TOKENIZER_CODE = """
from transformers import TokenizersBackend


class ScaledTokenizer(TokenizersBackend):
    pass
"""
AUTO_MAP = {
    "AutoConfig": "configuration_scaled.ScaledConfig",
    "AutoModel": "modeling_scaled.ScaledModel",
    "AutoModelForCausalLM": "modeling_scaled.ScaledForCausalLM",
}


def build(folder):
    """Returns the folder of a Llama whose last hidden states are doubled."""
    tiny_model(folder)
    (folder / "configuration_scaled.py").write_text(_CONFIG_CODE)
    (folder / "modeling_scaled.py").write_text(_MODEL_CODE)
    (folder / "tokenization_scaled.py").write_text(_TOKENIZER_CODE)
    edit(folder / "config.json", model_type="scaled", architectures=["ScaledForCausalLM"], auto_map=AUTO_MAP)
    tokenizer_classes = {"AutoTokenizer": [None, "tokenization_scaled.ScaledTokenizer"]}
    edit(folder / "tokenizer_config.json", tokenizer_class="ScaledTokenizer", auto_map=tokenizer_classes)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
