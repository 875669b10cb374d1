"""The parts of the spec that say which model learns, for how long, and how fast."""

from typing import Annotated, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from nrl_api.schema.base import NO_CRD_DEFAULT, CelRule, FieldError, Json, Strict
from nrl_api.schema.string_types import Text, Word
from nrl_api.spec.parallelism import Parallelism

NO_TEMPLATE = "none"
LORA_LEARNING_RATE = 1e-5
_MEGATRON_ONLY = ("tensor", "pipeline", "expert")
_NEEDS_DECAY = "needs decay: linear or cosine"
_ONE_LENGTH = "give steps or epochs, not both"


class Lora(Strict):
    rank: int = Field(default=16, ge=1, le=1024, description="The rank of each adapter.")
    alpha: float = Field(default=32.0, gt=0, le=10**6, description="An adapter counts alpha / rank times.")
    targets: list[Word] | None = Field(
        default=None,
        min_length=1,
        max_length=64,
        description="The linear layers to adapt, such as `q_proj`. Unset: all of the language model's but the output.",
    )


class Model(Strict):
    name: Text = Field(description="A Hugging Face model id, or the path of a model folder.")
    revision: Word | None = Field(default=None, description="A branch, tag or commit of a hub model. Unset: `main`.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto",
        description="The precision to compute and export in. The optimizer and checkpoints keep float32 weights, as "
        "does the export with `lora`. `auto` is bfloat16 where the trainer's hardware has it, and float32 elsewhere.",
    )
    chat_template: Text | None = Field(
        default=None,
        description="A Jinja file to use as the chat template, which the exported model then has too; or `none`, for "
        "text that goes through no template. Unset: the model's own.",
    )
    lora: Lora | None = Field(default=None, description="Trains adapters, and leaves the model's own weights alone.")

    @property
    def chat_template_file(self) -> str | None:
        return None if self.chat_template == NO_TEMPLATE else self.chat_template


class WarmUp(Strict):
    steps: int = Field(ge=1, le=10**9, description="Steps of SFT on `data.warmUp`, before those of `training`.")
    batch_size: int | None = Field(default=None, ge=1, le=2**16, description="Unset: that of `training`.")
    learning_rate: float | None = Field(
        default=None, ge=0, le=1, description="It stays constant. Unset: that of `training`."
    )


class Schedule(Strict):
    decay: Literal["none", "linear", "cosine"] = Field(
        default="none", description="How the rate falls from the end of the ramp to the last step."
    )
    warm_up_steps: int = Field(default=0, ge=0, le=10**9, description="The first steps, in which it rises evenly.")
    final_share: float = Field(default=0.0, ge=0, le=1, description="Of `learningRate`, what the decay falls to.")

    rules = (CelRule("self.decay != 'none' || self.finalShare == 0.0", _NEEDS_DECAY, "finalShare"),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay == "none" and self.final_share:
            raise FieldError("finalShare", _NEEDS_DECAY)
        return self


class Training(Strict):
    backend: Literal["fsdp", "megatron"] = Field(
        default="fsdp",
        description="What trains the model: FSDP2, or Megatron-Core for Llama, Qwen2, Qwen3 and Qwen3-MoE.",
    )
    steps: int = Field(default=100, ge=1, le=10**9, json_schema_extra=NO_CRD_DEFAULT, description="Batches to take.")
    epochs: float | None = Field(
        default=None, gt=0, le=10**6, description="Or passes over the data, rounded up to whole steps."
    )
    batch_size: int = Field(default=16, ge=1, le=2**16, description="Prompts or rows in a step.")
    learning_rate: float = Field(
        default=1e-6,
        ge=0,
        le=1,
        json_schema_extra=NO_CRD_DEFAULT,
        description="Adam's learning rate. With `model.lora`, the default is 1e-5.",
    )
    schedule: Schedule | None = Field(default=None, description="How that changes. Unset: it stays constant.")
    max_grad_norm: float = Field(default=1.0, gt=0, description="The gradient is clipped to this norm.")
    seed: int = Field(default=0, ge=0, le=2**32 - 1, description="Fixes the order of the data and the sampling.")
    max_tokens_per_device: int = Field(
        default=4096,
        ge=1,
        le=2**24,
        description="Tokens in one forward pass; lower it to save memory. A longer sample goes alone, uncut.",
    )
    share_prompts: bool = Field(
        default=True,
        description="Samples of one prompt compute it once, for the same gradient. Not so for a vision-language model, "
        "nor under Megatron's `context`.",
    )
    recompute_activations: bool = Field(
        default=False, description="Keeps only each layer's input for the backward pass: less memory, more time."
    )
    offload: bool = Field(
        default=False,
        description="Adam's state, and a model that is not computing, wait in the host's memory: less GPU memory, "
        "more time.",
    )
    trace_steps: list[Annotated[int, Field(ge=1, le=10**9)]] | None = Field(
        default=None,
        min_length=1,
        max_length=16,
        description="Steps of which PyTorch's profiler writes traces into the run directory.",
    )
    parallelism: Parallelism = Field(
        default_factory=Parallelism, description="How ranks split the work. Those left over split the batch."
    )

    rules = (
        CelRule("!(has(self.steps) && has(self.epochs))", _ONE_LENGTH, "epochs"),
        *(
            CelRule(
                f"self.backend == 'megatron' || self.parallelism.{kind} == 1",
                "needs backend: megatron",
                f"parallelism.{kind}",
            )
            for kind in _MEGATRON_ONLY
        ),
    )

    def with_defaults_for(self, model: Model | None) -> Self:
        """They do not count as set, since a manifest goes to the cluster as it was written."""
        if not (model and model.lora) or "learning_rate" in self.model_fields_set:
            return self
        filled = self.model_copy()
        vars(filled)["learning_rate"] = LORA_LEARNING_RATE
        return filled

    @model_serializer(mode="wrap")
    def _one_length(self, dump: SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in dump(self).items() if key != "steps" or not self.epochs}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise FieldError("epochs", _ONE_LENGTH)
        for kind in _MEGATRON_ONLY:
            if self.backend != "megatron" and getattr(self.parallelism, kind) > 1:
                raise FieldError(f"parallelism.{kind}", "needs backend: megatron; fsdp shards over all ranks by itself")
        return self
