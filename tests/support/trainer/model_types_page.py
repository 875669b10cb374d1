"""Writes docs/model-types.md from the tables that the tests run."""

from nrl_trainer.backends.protocol import Packing
from nrl_trainer.engines import lora_support, route_support
from tests.support.common import CHECKOUT
from tests.support.trainer import model_types, models, vision_models

PAGE = CHECKOUT / "docs" / "model-types.md"
_PATHS = {Packing.SHARED_PROMPTS: "Shared prompts", Packing.PACKED: "Packed", Packing.NONE: "One at a time"}
_INTRODUCTION = """\
# Tested model types

<!-- `make generate` writes this page from the tests' tables. -->

Each row is a `model_type` that the tests train as a tiny random model on a CPU, and compare with transformers. Other
causal models [work too](models.md#supported-models). No full-size model of these types has been run on a GPU.

Every type is tested on FSDP2, on [the path](models.md#how-samples-are-packed) that is named, and with the transformers
engine. A blank under vLLM means that no test covers it. [Some types need care](models.md#engines) there.

| `model_type` | FSDP2's path | Megatron | vLLM | Images | Router replay |
|---|---|---|---|---|---|
"""


def render():
    on_megatron = {models.model_type(name) for name in models.FAMILIES}
    on_vllm = {*model_types.VLLM_IN_A_RUN, *model_types.VLLM_BESIDE_A_TRAINER}
    on_vllm |= {*lora_support.VLLM_FAMILIES, *vision_models.FAMILIES}
    packings = {name: model_type.packing for name, model_type in model_types.MODEL_TYPES.items()}
    columns = (on_megatron, on_vllm, vision_models.FAMILIES, route_support.REPLAY_FAMILIES)
    rows = []
    for name, packing in sorted(packings.items()):
        marks = ["Yes" if name in tested else "" for tested in columns]
        rows.append(f"| `{name}` | {_PATHS[packing]} | {' | '.join(marks)} |\n")
    return _INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())
