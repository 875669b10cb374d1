"""Frozen models that rewards can ask, and what they and the rewards' pods need of the rest of a spec."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.schema.base import FieldError, Json, Strict
from nrl_api.schema.cel import (
    Predicate,
    ValidationRule,
    above,
    differs,
    given,
    refuse,
    repeats,
    rules_of,
    some_has,
    unused,
)
from nrl_api.schema.string_types import CurveName, Text, Word

# Arguments of vLLM that are not the user's to set, and why.
_RESERVED = {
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
    name: CurveName = Field(description="What rewards call it.")
    model: Text = Field(description="A Hugging Face model id, or the path of a model folder.")
    revision: Word | None = Field(default=None, description="A branch, tag or commit of a hub model. Unset: `main`.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto", description="The precision to compute in. `auto` is bfloat16 where the hardware has it."
    )
    engine: Literal["vllm", "transformers"] = Field(default="vllm", description="What serves it.")
    max_new_tokens: int = Field(default=256, ge=1, le=2**20, description="Its longest answer.")
    max_prompt_tokens: int | None = Field(
        default=None,
        ge=1,
        le=2**20,
        description="Its longest question; a longer one is an error. Unset: 2048 more than the policy's prompt and "
        "reply, if the model's context holds that.",
    )
    temperature: float = Field(default=0.0, ge=0, le=10, description="0 takes the likeliest token.")
    template_args: dict[str, JsonValue] | None = Field(
        default=None, description="Arguments for its chat template, such as `enable_thinking: false`."
    )
    tensor_parallel: int = Field(
        default=1, ge=1, le=64, description="GPUs of one pod that make up an engine. Without GPUs, its processes."
    )
    engine_args: dict[str, JsonValue] | None = Field(default=None, description="More arguments for `vllm.LLM`.")

    rules = rules_of(_VLLM_ONLY)

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(_VLLM_ONLY, self.document())
        for names, reason in _RESERVED.items():
            for name in set(names) & set(self.engine_args or ()):
                raise FieldError(f"engineArgs.{name}", f"cannot be given here: {reason}")
        return self


_LOST_JUDGE = (
    "r.name == 'judge' && !(has(self.auxiliaryModels)"
    " && (!has(r.model) || self.auxiliaryModels.exists(m, m.name == r.model)))"
)


def _lost_judge(field: str, cel: str, lists: Callable[[Json], list[list[Json]]]) -> ValidationRule:
    def holds(spec: Json) -> bool:
        names = [each["name"] for each in spec.get("auxiliaryModels", ())]
        judges = (reward for rewards in lists(spec) for reward in rewards if reward["name"] == "judge")
        return any(not names or judge.get("model", names[0]) not in names for judge in judges)

    return ValidationRule(
        field, given(field) & Predicate(cel, holds), "has a judge whose model is not named in auxiliaryModels"
    )


def _lost_in_sets(key: str) -> ValidationRule:
    cel = f"self.data.{key}.exists(s, has(s.rewards) && s.rewards.exists(r, {_LOST_JUDGE}))"
    return _lost_judge(f"data.{key}", cel, lambda spec: [each.get("rewards", []) for each in spec["data"][key]])


_MODELS = given("auxiliaryModels")
_PODS = given("cluster.auxiliary")
_SCORED = given("rewards") | some_has("data.mixture", "rewards") | some_has("data.eval", "rewards")
MOST_MODELS = 8
# Written out, since Kubernetes 1.29 takes the result of `map` to be endless, and would refuse the CRD for its cost.
_TERMS = (
    f"(size(self.auxiliaryModels) > {i} ? self.auxiliaryModels[{i}].tensorParallel : 0)" for i in range(MOST_MODELS)
)
_UNEVEN = Predicate(
    f"(self.cluster.auxiliary.gpus % ({' + '.join(_TERMS)}) != 0)",
    lambda spec: bool(spec["cluster"]["auxiliary"]["gpus"] % sum(m["tensorParallel"] for m in spec["auxiliaryModels"])),
)

# On the spec.
REFUSALS = (
    ValidationRule("auxiliaryModels", repeats("auxiliaryModels", "name"), "give each its own name"),
    unused("auxiliaryModels", ~_SCORED, "only rewards ask them, and there are none; remove it"),
    unused("cluster.rewards", ~_SCORED, "there are no rewards to run there; remove it"),
    unused("cluster.auxiliary", ~_MODELS, "needs auxiliaryModels"),
    ValidationRule(
        "cluster.auxiliary",
        _MODELS & ~_PODS & (above("cluster.trainer.gpus", 0) | above("cluster.rollout.gpus", 0)),
        "required for auxiliaryModels in a run with GPUs, which the policy fills",
    ),
    ValidationRule(
        "cluster.auxiliary.gpus",
        _MODELS & _PODS & _UNEVEN,
        "each pod serves every model, so this must be a multiple of the sum of their tensorParallel",
    ),
    _lost_judge("rewards", f"self.rewards.exists(r, {_LOST_JUDGE})", lambda spec: [spec["rewards"]]),
    *map(_lost_in_sets, ("mixture", "eval")),
)
