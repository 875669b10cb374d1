"""`spec.rewards`: the functions that score a completion."""

from collections import Counter
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from nrl_api.errors import either
from nrl_api.schema.base import Strict
from nrl_api.schema.cel import ValidationRule, among, cel_rules, enforce, given, unused
from nrl_api.schema.string_types import CurveName, Passage, Text, function_name

WITH_MODEL = ("reward-model", "judge")  # These ask one of `auxiliaryModels`.
BUILT_IN = ("math", "exact", "regex", "format", "length", "code", *WITH_MODEL)
_USER_FUNCTION = "module:function"
_KINDS_BY_FIELD = {
    "args": (_USER_FUNCTION,),
    "timeoutSeconds": ("math", "regex", "code", _USER_FUNCTION),
    "pattern": ("regex", "exact", "judge"),
    "ignoreCase": ("regex", "exact"),
    "thinkTag": ("format",),
    "answerTag": ("format",),
    "targetTokens": ("length",),
    "model": WITH_MODEL,
    "prompt": ("judge",),
    "maxScore": ("judge",),
}


def _only_for(field: str, kinds: tuple[str, ...]) -> ValidationRule:
    """Returns the rule that refuses the field in a reward of any other kind."""
    if _USER_FUNCTION in kinds:  # A user's function may have any name, so the other kinds are listed instead.
        is_other_kind = among("name", *(kind for kind in BUILT_IN if kind not in kinds))
    else:
        is_other_kind = ~among("name", *kinds)
    return unused(field, is_other_kind, f"only for {either(kinds)}; remove it")


_RULES = (
    *(_only_for(field, kinds) for field, kinds in _KINDS_BY_FIELD.items()),
    ValidationRule("pattern", among("name", "regex") & ~given("pattern"), "required for regex"),
    ValidationRule("prompt", among("name", "judge") & ~given("prompt"), "required for judge"),
)


class Reward(Strict):
    """One reward function, with its weight and its settings."""

    name: Annotated[str, function_name(*BUILT_IN)] = Field(
        description="The reward function: `math`, `exact`, `regex`, `format`, `length`, `code`, `reward-model`, "
        "`judge`, or `module:function` for your own, which may be plain or async, and written for TRL or for verl."
    )
    label: CurveName | None = Field(
        default=None, description="The name of this reward in the metrics. Defaults to `name`."
    )
    weight: float = Field(default=1.0, description="The weight of this reward in the sum.")
    args: dict[str, JsonValue] | None = Field(
        default=None, description="Additional keyword arguments for your function."
    )
    timeout_seconds: int | None = Field(
        default=None,
        ge=1,
        le=86400,
        description="Limits the time of one call. A time-out is an error, and not a reward of 0. Defaults to 5 for "
        "`math` and `regex`, and to no limit for your function. For `code` it limits each run of the solution, which "
        "then earns 0, and defaults to 10.",
    )
    pattern: Text | None = Field(
        default=None,
        description="A regular expression. `regex` looks for it in the completion. The first group of its last match "
        "is the answer in the completion for `exact`, and the score in the verdict for `judge`.",
    )
    ignore_case: bool | None = Field(
        default=None, description="If true, `regex` and `exact` ignore case. Defaults to false."
    )
    think_tag: CurveName | None = Field(
        default=None,
        description="The tag that `format` expects around the thinking. `math`, `exact` and `code` skip it too. "
        "Defaults to think.",
    )
    answer_tag: CurveName | None = Field(
        default=None, description="The tag that `format` expects around the answer. By default the answer needs none."
    )
    target_tokens: int | None = Field(
        default=None,
        ge=0,
        le=2**20,
        description="The length of a completion that `length` scores highest. Defaults to 0.",
    )
    model: CurveName | None = Field(
        default=None,
        description="The one of `auxiliaryModels` that `reward-model` or `judge` queries. Defaults to the first.",
    )
    prompt: Passage | None = Field(
        default=None,
        description="The judge's prompt, with `{reply}` for the completion, and any of `{prompt}`, `{answer}` and "
        "other columns.",
    )
    max_score: float | None = Field(
        default=None,
        gt=0,
        le=10**6,
        description="A judge's verdict is a number from 0 to this, which counts as a reward of 1. Defaults to 10.",
    )

    rules = cel_rules(_RULES)

    @property
    def curve(self) -> str:
        """The name of this reward in the metrics."""
        return self.label or self.name

    @model_validator(mode="after")
    def _check(self) -> Self:
        enforce(_RULES, self.document())
        return self


def _require_distinct_names(rewards: list[Reward]) -> list[Reward]:
    for curve, count in Counter(reward.curve for reward in rewards).items():
        if count > 1:
            raise ValueError(f"the name {curve} is given {count} times; give each its own label")
    return rewards


_DISTINCT_NAMES_RULE = {
    "rule": "self.all(a, self.exists_one(b, (has(a.label) ? a.label : a.name) == (has(b.label) ? b.label : b.name)))",
    "message": "each name may be given once; give each its own label",
}
Rewards = Annotated[
    list[Reward],
    Field(min_length=1, max_length=16, json_schema_extra={"x-kubernetes-validations": [{**_DISTINCT_NAMES_RULE}]}),
    AfterValidator(_require_distinct_names),
]
