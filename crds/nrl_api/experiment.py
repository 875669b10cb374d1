"""The parts of the spec that say what our trainer learns, from what, and how."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nrl_api.base import NO_CRD_DEFAULT, FieldError, Rule, Strict
from nrl_api.errors import suggestion
from nrl_api.formats import RewardName, Text, Word
from nrl_api.parallelism import Parallelism

BUILTIN = "builtin:"
TASKS = [f"{BUILTIN}counting"]
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MEGATRON_ONLY = ("tensor", "pipeline", "expert")


class Model(Strict):
    name: Text = Field(description="A Hugging Face model id, or the path of a model folder.")
    revision: Word | None = Field(default=None, description="A branch, tag or commit of a hub model. Unset: `main`.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto",
        description="The precision to compute and export in. The optimizer and checkpoints keep float32 weights. "
        "`auto` is bfloat16 where the trainer's hardware has it, and float32 elsewhere.",
    )


class Algorithm(Strict):
    name: Literal["grpo"] = Field(default="grpo", description="The algorithm.")
    group_size: int = Field(
        default=8,
        ge=2,
        le=1024,
        json_schema_extra=NO_CRD_DEFAULT,
        description="Replies sampled for each prompt. A reply's advantage is its reward measured against its group.",
    )
    importance_cap: float | None = Field(
        default=None,
        ge=1,
        description="Weighs each token by its probability under the trainer over that under the engine, up to this. "
        "Unset: 2 if `rollout.maxStaleness` is above 0, and otherwise no weighing.",
    )


class Columns(Strict):
    prompt: Text | None = Field(
        default=None,
        description="The column of prompts, as text or chat messages. "
        "Unset: the one named prompt, question, problem, query, instruction or messages.",
    )
    answer: Text | None = Field(
        default=None,
        description="The column that rewards get as `answer`. "
        "Unset: the first there is of answer, final_answer, ground_truth, solution and target.",
    )


class DataSet(Strict):
    path: Text = Field(
        description="A Hugging Face data set id or folder, a JSONL file, or the generated task `builtin:counting`."
    )
    subset: Text | None = Field(default=None, description="The configuration of a Hugging Face data set.")
    split: Text | None = Field(default=None, description="The split of a Hugging Face data set. Unset: `train`.")
    columns: Columns = Field(default_factory=Columns, description="Which columns hold what.")

    rules = (
        Rule(
            f"!self.path.startsWith('{BUILTIN}') || self.path in {TASKS}", f"the tasks are {', '.join(TASKS)}", "path"
        ),
        *(
            Rule(
                f"!has(self.{field}) || !(self.path.startsWith('{BUILTIN}')"
                f" || {list(JSONL_SUFFIXES)}.exists(suffix, self.path.endsWith(suffix)))",
                "only a Hugging Face data set has one",
                field,
            )
            for field in ("subset", "split")
        ),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path.startswith(BUILTIN) and self.path not in TASKS:
            raise FieldError("path", f"there is no task {self.path}; {suggestion(self.path, TASKS)}")
        if self.path.startswith(BUILTIN) or self.path.endswith(JSONL_SUFFIXES):
            for field in ("subset", "split"):
                if getattr(self, field):
                    raise FieldError(field, "only a Hugging Face data set has one; remove it")
        return self


class Data(Strict):
    train: DataSet = Field(description="The prompts to train on, shuffled anew for each pass.")
    system_prompt: str | None = Field(
        default=None,
        min_length=1,
        max_length=32768,
        description="A system message for each prompt that has none of its own.",
    )
    max_prompt_tokens: int = Field(
        default=1024, ge=1, le=2**20, description="Longer prompts are dropped and counted, never cut."
    )


class Reward(Strict):
    name: RewardName = Field(
        description="`math`, or `module:function` for your own, called as `f(completions, **columns) -> list[float]`."
    )
    weight: float = Field(default=1.0, description="Its factor in the sum of rewards.")


Rewards = Annotated[list[Reward], Field(min_length=1, max_length=16)]


class Training(Strict):
    backend: Literal["fsdp", "megatron"] = Field(
        default="fsdp",
        description="What trains the model: FSDP2, or Megatron-Core for Llama, Qwen2, Qwen3 and Qwen3-MoE.",
    )
    steps: int = Field(default=100, ge=1, le=10**9, description="Optimizer steps to take.")
    batch_size: int = Field(default=16, ge=1, le=2**16, description="Prompts in a step.")
    learning_rate: float = Field(default=1e-6, ge=0, le=1, description="Adam's learning rate, which stays constant.")
    max_grad_norm: float = Field(default=1.0, gt=0, description="The gradient is clipped to this norm.")
    seed: int = Field(default=0, ge=0, le=2**32 - 1, description="Fixes the order of the data and the sampling.")
    max_tokens_per_device: int = Field(
        default=4096,
        ge=1,
        le=2**24,
        description="Tokens in one forward pass; lower it to save memory. A longer sample goes alone, uncut.",
    )
    recompute_activations: bool = Field(
        default=False, description="Keeps only each layer's input for the backward pass: less memory, more time."
    )
    parallelism: Parallelism = Field(
        default_factory=Parallelism, description="How ranks split the work. Those left over split the batch."
    )

    rules = tuple(
        Rule(
            f"self.backend == 'megatron' || self.parallelism.{kind} == 1",
            "needs backend: megatron",
            f"parallelism.{kind}",
        )
        for kind in _MEGATRON_ONLY
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind in _MEGATRON_ONLY:
            if self.backend != "megatron" and getattr(self.parallelism, kind) > 1:
                raise FieldError(f"parallelism.{kind}", "needs backend: megatron; fsdp shards over all ranks by itself")
        return self
