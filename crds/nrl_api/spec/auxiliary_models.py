"""`spec.auxiliaryModels`, the frozen models of rewards and teachers, and the rules for auxiliary and reward pods."""

import json
from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.schema.base import FieldError, Json, Strict
from nrl_api.schema.cel import (
    Predicate,
    ValidationRule,
    above,
    cel_rules,
    differs,
    enforce,
    given,
    repeats,
    unused,
)
from nrl_api.schema.string_types import CurveName, Text, Word
from nrl_api.spec.episodes import HAS_REWARDS
from nrl_api.spec.rewards import WITH_MODEL
from nrl_api.spec.teachers import HAS_TEACHER

# Arguments of vLLM that are not the user's to set, and why.
_RESERVED_ENGINE_ARGS = {
    ("model", "tokenizer"): "set model",
    ("revision",): "set revision",
    ("dtype",): "set dtype",
    ("max_model_len",): "it follows from maxPromptTokens and maxNewTokens",
    ("tensor_parallel_size",): "set tensorParallel",
    ("pipeline_parallel_size", "data_parallel_size", "distributed_executor_backend"): "nrl places the engines",
    ("weight_transfer_config", "worker_extension_cls"): "nrl sets it",
}
_OTHER_ENGINE = differs("engine", "vllm")
_VLLM_ONLY = (
    unused("tensorParallel", _OTHER_ENGINE, "needs engine: vllm", above("tensorParallel", 1)),
    unused("engineArgs", _OTHER_ENGINE, "needs engine: vllm"),
)


class AuxiliaryModel(Strict):
    """A frozen model, such as a judge, and the engine that serves it."""

    name: CurveName = Field(description="The name by which rewards and `teacher` refer to this model.")
    model: Text = Field(description="A Hugging Face model id, or the path of a model folder.")
    revision: Word | None = Field(
        default=None, description="A branch, tag or commit of a hub model. Defaults to `main`."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto", description="The precision to compute in. `auto` is bfloat16 where the hardware has it."
    )
    engine: Literal["vllm", "transformers"] = Field(
        default="vllm", description="The inference engine that serves this model."
    )
    max_new_tokens: int = Field(default=256, ge=1, le=2**20, description="The most tokens in one of its completions.")
    max_prompt_tokens: int | None = Field(
        default=None,
        ge=1,
        le=2**20,
        description="The most tokens in one of its prompts; a longer one is an error. Defaults to 2048 more than the "
        "policy's prompt and completion, if the model's context holds that.",
    )
    temperature: float = Field(
        default=0.0, ge=0, le=10, description="The sampling temperature. 0 takes the likeliest token."
    )
    template_args: dict[str, JsonValue] | None = Field(
        default=None, description="Arguments for its chat template, such as `enable_thinking: false`."
    )
    tensor_parallel: int = Field(
        default=1,
        ge=1,
        le=64,
        description="The number of GPUs of one pod that make up an engine. Without GPUs, it counts processes.",
    )
    engine_args: dict[str, JsonValue] | None = Field(default=None, description="Additional arguments for `vllm.LLM`.")

    rules = cel_rules(_VLLM_ONLY)

    @model_validator(mode="after")
    def _check(self) -> Self:
        enforce(_VLLM_ONLY, self.document())
        for names, reason in _RESERVED_ENGINE_ARGS.items():
            for name in set(names) & set(self.engine_args or ()):
                raise FieldError(f"engineArgs.{name}", f"cannot be given here: {reason}")
        return self


_LACKS_ITS_MODEL = (
    f"r.name in {json.dumps(WITH_MODEL)} && !(has(self.auxiliaryModels)"
    " && (!has(r.model) || self.auxiliaryModels.exists(m, m.name == r.model)))"
)


def _model_rule(field: str, cel: str, reward_lists: Callable[[Json], list[list[Json]]]) -> ValidationRule:
    """Returns the rule that each judge and reward model in `reward_lists(spec)` is in `auxiliaryModels`."""

    def holds(spec: Json) -> bool:
        names = [model["name"] for model in spec.get("auxiliaryModels", ())]
        asking = (reward for rewards in reward_lists(spec) for reward in rewards if reward["name"] in WITH_MODEL)
        return any(not names or reward.get("model", names[0]) not in names for reward in asking)

    return ValidationRule(
        field, given(field) & Predicate(cel, holds), "has a reward whose model is not named in auxiliaryModels"
    )


def _model_rule_for_data_sets(key: str) -> ValidationRule:
    cel = f"self.data.{key}.exists(s, has(s.rewards) && s.rewards.exists(r, {_LACKS_ITS_MODEL}))"
    return _model_rule(f"data.{key}", cel, lambda spec: [data_set.get("rewards", []) for data_set in spec["data"][key]])


_HAS_MODELS = given("auxiliaryModels")
_HAS_PODS = given("cluster.auxiliary")
MAX_MODELS = 8
_GPUS_DO_NOT_DIVIDE = Predicate(
    "(self.cluster.auxiliary.gpus % self.auxiliaryModels.map(model, int(model.tensorParallel)).sum() != 0)",
    lambda spec: bool(
        spec["cluster"]["auxiliary"]["gpus"] % sum(model["tensorParallel"] for model in spec["auxiliaryModels"])
    ),
)

# These are checked on the whole spec.
SPEC_RULES = (
    ValidationRule("auxiliaryModels", repeats("auxiliaryModels", "name"), "give each its own name"),
    unused("auxiliaryModels", ~HAS_REWARDS & ~HAS_TEACHER, "the run has no reward or teacher to use them; remove it"),
    unused("cluster.rewards", ~HAS_REWARDS, "there are no rewards to run there; remove it"),
    unused("cluster.auxiliary", ~_HAS_MODELS, "needs auxiliaryModels"),
    ValidationRule(
        "cluster.auxiliary",
        _HAS_MODELS & ~_HAS_PODS & (above("cluster.trainer.gpus", 0) | above("cluster.rollout.gpus", 0)),
        "required for auxiliaryModels in a run with GPUs, which the policy fills",
    ),
    ValidationRule(
        "cluster.auxiliary.gpus",
        _HAS_MODELS & _HAS_PODS & _GPUS_DO_NOT_DIVIDE,
        "each pod serves every model, so this must be a multiple of the sum of their tensorParallel",
    ),
    _model_rule("rewards", f"self.rewards.exists(r, {_LACKS_ITS_MODEL})", lambda spec: [spec["rewards"]]),
    *map(_model_rule_for_data_sets, ("mixture", "eval")),
)
