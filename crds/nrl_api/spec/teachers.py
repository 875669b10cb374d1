"""The rules for distillation's teachers, which are checked on the whole spec."""

from collections.abc import Callable

from nrl_api.schema.base import Json
from nrl_api.schema.cel import Predicate, ValidationRule, all_have, among, given, some_has
from nrl_api.spec.algorithm import GROUP_ADVANTAGES
from nrl_api.spec.episodes import WORKFLOW_FIELDS

_SOURCE_HAS_TEACHER = some_has("data.mixture", "teacher")
HAS_TEACHER = given("algorithm.teacher") | _SOURCE_HAS_TEACHER
_IS_DISTILLATION = among("algorithm.name", "distill")
_NEEDS_TEACHER = (
    ((_IS_DISTILLATION | among("algorithm.advantage", "none")) & ~among("mode", "evaluate"))
    | _SOURCE_HAS_TEACHER
    | given("algorithm.teacherTopK", "algorithm.teacherWeight")
)
# Whether anything scores the completions that are trained on. Those in a buffer have been scored.
_SCORERS = ("rewards", *WORKFLOW_FIELDS)
HAS_TRAINING_REWARDS = given(*_SCORERS) | some_has("data.mixture", *_SCORERS) | among("mode", "learn")
_COMPARES_WITHIN_GROUPS = ~given("algorithm.advantage") | among("algorithm.advantage", *GROUP_ADVANTAGES)


def _is_no_model(name_cel: str) -> str:
    return f"!(has(self.auxiliaryModels) && self.auxiliaryModels.exists(m, m.name == {name_cel}))"


def _known_teachers_rule(field: str, cel: str, teachers: Callable[[Json], list[str]]) -> ValidationRule:
    """Returns the rule that each of `teachers(spec)` is in `auxiliaryModels`."""

    def holds(spec: Json) -> bool:
        return not set(teachers(spec)) <= {model["name"] for model in spec.get("auxiliaryModels", ())}

    return ValidationRule(
        field, given(field) & Predicate(f"({cel})", holds), "names a teacher that auxiliaryModels lacks"
    )


SPEC_RULES = (
    ValidationRule(
        "algorithm.teacher",
        _NEEDS_TEACHER & ~given("algorithm.teacher") & ~all_have("data.mixture", "teacher"),
        "required for distillation, unless each source of data.mixture names its own",
    ),
    _known_teachers_rule(
        "algorithm.teacher", _is_no_model("self.algorithm.teacher"), lambda spec: [spec["algorithm"]["teacher"]]
    ),
    _known_teachers_rule(
        "data.mixture",
        f"self.data.mixture.exists(s, has(s.teacher) && {_is_no_model('s.teacher')})",
        lambda spec: [source["teacher"] for source in spec["data"]["mixture"] if "teacher" in source],
    ),
    ValidationRule(
        "data.mixture",
        _SOURCE_HAS_TEACHER & among("mode", "generate"),
        "has a teacher, but only the run that learns asks one; give it there as algorithm.teacher",
    ),
    ValidationRule(
        "algorithm.groupSize",
        _IS_DISTILLATION & among("algorithm.groupSize", 1) & HAS_TRAINING_REWARDS & _COMPARES_WITHIN_GROUPS,
        "must be 2 or more to learn from the rewards too; to only measure them, set algorithm.advantage: none",
    ),
)
