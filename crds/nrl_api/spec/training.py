"""The parts of the spec that say which model learns, for how long, and how fast."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, SerializerFunctionWrapHandler, model_serializer, model_validator

from nrl_api.schema.base import NO_CRD_DEFAULT, CelRule, FieldError, Json, Strict
from nrl_api.schema.cel import leaves
from nrl_api.schema.markers import Needs, ReadBy, UsedBy
from nrl_api.schema.string_types import Text, Word
from nrl_api.spec.from_run import FromRun
from nrl_api.spec.parallelism import Parallelism

NO_TEMPLATE = "none"
LORA_LEARNING_RATE = 1e-5
_MEGATRON_ONLY = ("tensor", "pipeline", "expert")
_NEEDS_NAME = "required, but missing; or else give fromRun"
_NAMED_BY_SOURCE = "takes the place of name and revision; remove those"
_NEEDS_DECAY = "needs decay: linear or cosine"
_ONE_LENGTH = "give steps or epochs, not both"
# Keys of a model's config that are not the user's to override, and why.
_RESERVED_CONFIG_KEYS = {
    ("dtype", "torch_dtype"): "set spec.model.dtype",
    ("model_type", "architectures", "auto_map"): "it chooses the model's code; edit a copy of the model",
    ("quantization_config",): "it describes the model's files",
}


class Lora(Strict):
    """The LoRA adapters to train."""

    rank: int = Field(default=16, ge=1, le=1024, description="The rank of each adapter.")
    alpha: float = Field(default=32.0, gt=0, le=10**6, description="An adapter's output is scaled by alpha / rank.")
    targets: list[Word] | None = Field(
        default=None,
        min_length=1,
        max_length=64,
        description="The linear layers to adapt, such as `q_proj`. Defaults to all of the language model's but the "
        "output layer.",
    )
    dropout: Annotated[float | None, UsedBy.OPTIMIZER] = Field(
        default=None,
        ge=0,
        le=0.9,
        description="The share of an adapter's inputs that are zeroed in an update. Defaults to 0.",
    )


class Model(Strict):
    """The policy model."""

    # With `from_run` it is empty, until the trainer has looked up that run's model.
    name: Text = Field(
        default_factory=str,
        description="A Hugging Face model id, or the path of a model folder. It is required without `fromRun`.",
    )
    from_run: FromRun | None = Field(
        default=None, description="In place of `name`, begins with the weights of another run's checkpoint."
    )
    revision: Word | None = Field(
        default=None, description="A branch, tag or commit of a hub model. Defaults to `main`."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto",
        description="The precision to compute and export in. The optimizer and checkpoints keep float32 weights, as "
        "does the export with `lora`. `auto` is bfloat16 where the trainer's hardware has it, and float32 elsewhere.",
    )
    tokenizer: Text | None = Field(
        default=None,
        description="A Hugging Face model id or a folder whose tokenizer and chat template the run uses, and which "
        "the exported model then has too. Defaults to the model's own.",
    )
    chat_template: Text | None = Field(
        default=None,
        description="A Jinja file to use as the chat template, which the exported model then has too; or `none`, for "
        "text that goes through no template. Defaults to the model's own.",
    )
    lora: Annotated[Lora | None, UsedBy.TRAIN_WORKERS] = Field(
        default=None, description="Trains LoRA adapters, and keeps the model's own weights frozen."
    )
    config_overrides: dict[str, JsonValue] | None = Field(
        default=None,
        description="Values that replace those of the model's `config.json`, in the trainer, the engines and the "
        "export. A mapping, such as `rope_parameters` or `text_config`, is merged with the model's.",
    )
    trust_remote_code: bool | None = Field(
        default=None,
        description="Runs the Python files that come with the model, at its pinned commit, in the run's pods and with "
        "their rights. Defaults to false.",
    )

    rules = (
        CelRule("has(self.name) || has(self.fromRun)", _NEEDS_NAME, "name"),
        CelRule("!has(self.fromRun) || !(has(self.name) || has(self.revision))", _NAMED_BY_SOURCE, "fromRun"),
    )

    @model_serializer(mode="wrap")
    def _omit_empty_name(self, dump: SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in dump(self).items() if key != "name" or value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.name or self.from_run):
            raise FieldError("name", _NEEDS_NAME)
        if self.from_run and (self.name or self.revision):
            raise FieldError("fromRun", _NAMED_BY_SOURCE)
        paths = leaves(self.config_overrides or {})
        for path, value in paths.items():
            field = f"configOverrides.{path}"
            for keys, reason in _RESERVED_CONFIG_KEYS.items():
                if set(keys) & set(path.split(".")):
                    raise FieldError(field, f"cannot be given here: {reason}")
            if any(other.startswith(f"{path}.") for other in paths):
                raise FieldError(field, f"is set to {value!r}, and also has keys of its own; give one or the other")
        return self

    @property
    def has_dropout(self) -> bool:
        return bool(self.lora and self.lora.dropout)

    @property
    def chat_template_file(self) -> str | None:
        return None if self.chat_template == NO_TEMPLATE else self.chat_template


class WarmUp(Strict):
    """The SFT phase before the algorithm."""

    steps: int = Field(
        ge=1, le=10**9, description="The number of SFT steps on `data.warmUp`, before those of `training`."
    )
    batch_size: int | None = Field(
        default=None,
        ge=1,
        le=2**16,
        description="The number of rows in a warm-up step. Defaults to `training.batchSize`.",
    )
    learning_rate: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The warm-up's learning rate, which stays constant. Defaults to `training.learningRate`.",
    )


class Schedule(Strict):
    """The learning-rate schedule."""

    decay: Literal["none", "linear", "cosine"] = Field(
        default="none", description="Says how the learning rate falls from the end of `warmUpSteps` to the last step."
    )
    warm_up_steps: int = Field(
        default=0, ge=0, le=10**9, description="The number of first steps in which the learning rate rises linearly."
    )
    start_share: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The share of `learningRate` that the first step has. The step after `warmUpSteps` is then the "
        "first at the full rate. By default, step n has the share n / `warmUpSteps`.",
    )
    final_share: float = Field(
        default=0.0, ge=0, le=1, description="The share of `learningRate` at which the decay ends."
    )

    rules = (CelRule("self.decay != 'none' || self.finalShare == 0.0", _NEEDS_DECAY, "finalShare"),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay == "none" and self.final_share:
            raise FieldError("finalShare", _NEEDS_DECAY)
        return self


class Optimizer(Strict):
    """The settings of AdamW."""

    weight_decay: float = Field(
        default=0.0,
        ge=0,
        le=10,
        description="Each update shrinks every trained weight by this times the learning rate.",
    )
    betas: list[Annotated[float, Field(ge=0, le=0.999999)]] = Field(
        default=[0.9, 0.999],
        min_length=2,
        max_length=2,
        description="The decay rates of the running means of the gradient and of its square.",
    )
    epsilon: float = Field(default=1e-8, gt=0, le=1, description="The term that is added to Adam's denominator.")


class Training(Strict):
    """The training backend, the optimizer and the length of the run."""

    backend: Annotated[Literal["fsdp", "megatron"], UsedBy.TRAIN_WORKERS] = Field(
        default="fsdp",
        description="The training backend. FSDP2 takes any causal model. Megatron-Core takes the Llama, Mistral, Qwen, "
        "DeepSeek-V3, GLM and GPT-OSS families, and no images.",
    )
    steps: Annotated[int, UsedBy.STEPS] = Field(
        default=100,
        ge=1,
        le=10**9,
        json_schema_extra=NO_CRD_DEFAULT,
        description="The number of steps to train for. Each takes one batch.",
    )
    epochs: Annotated[float | None, ReadBy.TRAINER, UsedBy.STEPS] = Field(
        default=None,
        gt=0,
        le=10**6,
        description="In place of `steps`, the number of passes over the data, rounded up to whole steps. The rows that "
        "`algorithm.sampling` leaves out count too.",
    )
    batch_size: int = Field(default=16, ge=1, le=2**16, description="The number of prompts or rows in a step.")
    learning_rate: Annotated[float, UsedBy.OPTIMIZER] = Field(
        default=1e-6,
        ge=0,
        le=1,
        json_schema_extra=NO_CRD_DEFAULT,
        description="Adam's learning rate. With `model.lora`, the default is 1e-5.",
    )
    schedule: Annotated[Schedule | None, ReadBy.TRAINER, Needs.UPDATES] = Field(
        default=None, description="The learning-rate schedule. Without one, the learning rate stays constant."
    )
    optimizer: Annotated[Optimizer | None, ReadBy.TRAINER, UsedBy.OPTIMIZER] = Field(
        default=None, description="The settings of AdamW, for the policy and the critic."
    )
    max_grad_norm: Annotated[float, UsedBy.OPTIMIZER] = Field(
        default=1.0, gt=0, description="The gradient is clipped to this norm."
    )
    seed: int = Field(default=0, ge=0, le=2**32 - 1, description="Fixes the order of the data and the sampling.")
    max_tokens_per_device: Annotated[int, UsedBy.TRAIN_WORKERS] = Field(
        default=4096,
        ge=1,
        le=2**24,
        description="The most tokens in a micro-batch; lower it to save memory. A longer sample gets a micro-batch "
        "of its own, and is not truncated.",
    )
    share_prompts: Annotated[bool, UsedBy.TRAIN_WORKERS] = Field(
        default=True,
        description="If true, the samples of one prompt compute it once, as a shared prefix, with the same gradient. "
        "It has no effect for a prompt with images or a model with recurrent layers, nor under Megatron's `context`.",
    )
    router_replay: Annotated[bool, Needs.ROLLOUTS, UsedBy.OPTIMIZER] = Field(
        default=True,
        description="If true, a mixture of experts is trained with the experts that the engine chose for each token. "
        "It has no effect where the engine cannot report them.",
    )
    freeze_router: Annotated[bool, UsedBy.OPTIMIZER] = Field(
        default=False, description="If true, the weights of a mixture of experts' routers do not change."
    )
    recompute_activations: Annotated[bool, UsedBy.OPTIMIZER] = Field(
        default=False,
        description="Keeps only each layer's input for the backward pass, which takes less memory and more time.",
    )
    offload: Annotated[bool, UsedBy.TRAIN_WORKERS] = Field(
        default=False,
        description="Offloads Adam's state, and a model that is not computing, to the host's memory, which takes "
        "less GPU memory and more time.",
    )
    trace_steps: Annotated[list[Annotated[int, Field(ge=1, le=10**9)]] | None, ReadBy.TRAINER, UsedBy.STEPS] = Field(
        default=None,
        min_length=1,
        max_length=16,
        description="The steps of which PyTorch's profiler writes traces into the run directory.",
    )
    parallelism: Annotated[Parallelism, UsedBy.TRAIN_WORKERS] = Field(
        default_factory=Parallelism,
        description="Says how ranks split the model. The ranks that are left over are data-parallel.",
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
        """Returns these settings with the defaults that depend on the model.

        Those do not count as set, since a manifest goes to the cluster as it was written.
        """
        if not (model and model.lora) or "learning_rate" in self.model_fields_set:
            return self
        filled = self.model_copy()
        vars(filled)["learning_rate"] = LORA_LEARNING_RATE
        return filled

    @model_serializer(mode="wrap")
    def _omit_steps_with_epochs(self, dump: SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in dump(self).items() if key != "steps" or not self.epochs}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise FieldError("epochs", _ONE_LENGTH)
        for kind in _MEGATRON_ONLY:
            if self.backend != "megatron" and getattr(self.parallelism, kind) > 1:
                raise FieldError(f"parallelism.{kind}", "needs backend: megatron; fsdp shards over all ranks by itself")
        return self
