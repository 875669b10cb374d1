"""What scores a reply."""

from collections import Counter
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from nrl_api.errors import either
from nrl_api.schema.base import Strict
from nrl_api.schema.cel import ValidationRule, among, given, refuse, rules_of, unused
from nrl_api.schema.string_types import CurveName, Passage, Text, part

BUILT_IN = ("math", "exact", "regex", "format", "length", "judge")
_OWN = "module:function"
_KINDS_BY_FIELD = {
    "args": (_OWN,),
    "timeoutSeconds": ("math", "regex", _OWN),
    "pattern": ("regex", "exact", "judge"),
    "ignoreCase": ("regex", "exact"),
    "thinkTag": ("format",),
    "answerTag": ("format",),
    "targetTokens": ("length",),
    "model": ("judge",),
    "prompt": ("judge",),
    "maxScore": ("judge",),
}


def _only_for(field: str, kinds: tuple[str, ...]) -> ValidationRule:
    other = (
        among("name", *(kind for kind in BUILT_IN if kind not in kinds)) if _OWN in kinds else ~among("name", *kinds)
    )
    return unused(field, other, f"only for {either(kinds)}; remove it")


_REFUSALS = (
    *(_only_for(field, kinds) for field, kinds in _KINDS_BY_FIELD.items()),
    ValidationRule("pattern", among("name", "regex") & ~given("pattern"), "required for regex"),
    ValidationRule("prompt", among("name", "judge") & ~given("prompt"), "required for judge"),
)


class Reward(Strict):
    name: Annotated[str, part(*BUILT_IN)] = Field(
        description="`math`, `exact`, `regex`, `format`, `length`, `judge`, or `module:function` for your own, "
        "plain or async, written for TRL or for verl."
    )
    label: CurveName | None = Field(default=None, description="Names its curve. Unset: `name`.")
    weight: float = Field(default=1.0, description="Its factor in the sum of rewards.")
    args: dict[str, JsonValue] | None = Field(default=None, description="More keyword arguments for your function.")
    timeout_seconds: int | None = Field(
        default=None,
        ge=1,
        le=86400,
        description="For one call. To run out is an error, not a 0. Unset: 5 for `math` and `regex`, and no limit for "
        "your function.",
    )
    pattern: Text | None = Field(
        default=None,
        description="A regular expression. `regex` looks for it in the reply. For `exact` it finds the answer in the "
        "reply, and for `judge` the score in the verdict: the first group of its last match.",
    )
    ignore_case: bool | None = Field(default=None, description="For `regex` and `exact`. Unset: false.")
    think_tag: CurveName | None = Field(
        default=None,
        description="For `format`, the tag around the thinking. `math` and `exact` skip it too. Unset: think.",
    )
    answer_tag: CurveName | None = Field(
        default=None, description="And the tag around the answer. Unset: the answer needs none."
    )
    target_tokens: int | None = Field(
        default=None, ge=0, le=2**20, description="For `length`, the best length of a reply. Unset: 0."
    )
    model: CurveName | None = Field(
        default=None, description="For `judge`, which of `auxiliaryModels` it asks. Unset: the first."
    )
    prompt: Passage | None = Field(
        default=None, description="What it asks, with `{reply}`, and any of `{prompt}`, `{answer}` and other columns."
    )
    max_score: float | None = Field(
        default=None, gt=0, le=10**6, description="A verdict is a number from 0 to this, which counts as 1. Unset: 10."
    )

    rules = rules_of(_REFUSALS)

    @property
    def curve(self) -> str:
        return self.label or self.name

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(_REFUSALS, self.document())
        return self


def _distinct(rewards: list[Reward]) -> list[Reward]:
    for curve, count in Counter(each.curve for each in rewards).items():
        if count > 1:
            raise ValueError(f"the name {curve} is given {count} times; give each its own label")
    return rewards


_DISTINCT = {
    "rule": "self.all(a, self.exists_one(b, (has(a.label) ? a.label : a.name) == (has(b.label) ? b.label : b.name)))",
    "message": "each name may be given once; give each its own label",
}
Rewards = Annotated[
    list[Reward],
    Field(min_length=1, max_length=16, json_schema_extra={"x-kubernetes-validations": [{**_DISTINCT}]}),
    AfterValidator(_distinct),
]
