"""Which parts of a spec go together."""

from nrl_api.schema.base import Inapplicable, Json
from nrl_api.schema.cel import (
    Predicate,
    ValidationRule,
    above,
    all_have,
    among,
    differs,
    given,
    leaves,
    some_has,
    unused,
)
from nrl_api.spec.presets import OFFLINE

_OURS = ~given("entrypoint")
_OFFLINE = among("algorithm.name", *OFFLINE)
_ROWS = given("data.train", "data.mixture")
_LEARNS = among("mode", "train", "learn")
_SAMPLES_ROWS = among("mode", "train", "generate")
_EVALUATES, _GENERATES, _FROM_BUFFER = (among("mode", mode) for mode in ("evaluate", "generate", "learn"))
_SCORED = given("rewards", "workflow")
_FILTERS = differs("algorithm.sampling", "all") | (among("algorithm.name", "dapo") & ~given("algorithm.sampling"))
_NO_REPLIES = "sft and dpo sample no replies; remove it"
_NO_ENGINES = _OFFLINE | (_FROM_BUFFER & ~given("data.eval"))
_FOR_REPLIES = ("rewards", "workflow", "cluster.rollout", "rollout.engineArgs", "rollout.stop", "data.replyPrefix")
_FOR_LEARNING = ("warmUp", "algorithm.expert", "checkpoints.best", "training.schedule")


def _both(one: str, other: str) -> tuple[ValidationRule, ValidationRule]:
    return (
        ValidationRule(one, given(one) & ~given(other), f"needs {other}"),
        unused(other, ~given(one), f"needs {one}"),
    )


def _in_sets(field: str, key: str) -> ValidationRule:
    idle = Inapplicable((f"{field}[].{key}",), _OFFLINE.holds)
    return ValidationRule(field, _OFFLINE & some_has(field, key), f"has {key}, but {_NO_REPLIES}", idle)


def _changed(defaults: Json, *parts: str) -> dict[str, Predicate]:
    return {field: differs(field, value) for field, value in leaves({name: defaults[name] for name in parts}).items()}


def refusals(defaults: Json) -> tuple[ValidationRule, ...]:
    """The API server fills in `defaults`, so such a field is refused only with another value."""
    for_replies = {field: given(field) for field in _FOR_REPLIES} | _changed(defaults, "rollout")
    for_sets = ("rewards", "samples", "temperature", "passAt", "passLabel", "passReward")
    return (
        ValidationRule("mode", _OFFLINE & (_GENERATES | _FROM_BUFFER), "generate and learn need an RL algorithm"),
        ValidationRule("data.train", _OURS & given("data") & _SAMPLES_ROWS & ~_ROWS, "required, or else data.mixture"),
        ValidationRule("data", _OURS & ~given("data") & ~_FROM_BUFFER, "required without entrypoint"),
        ValidationRule(
            "data",
            _FROM_BUFFER & _ROWS,
            "the mode learn takes its rows from the buffer; remove train or mixture",
            Inapplicable(("data.train", "data.mixture"), _FROM_BUFFER.holds),
        ),
        ValidationRule("data.eval", _EVALUATES & ~given("data.eval"), "required in the mode evaluate"),
        unused("data.eval", _GENERATES, "the mode generate changes no weights; use evaluate"),
        ValidationRule(
            "rewards",
            _OURS & ~_OFFLINE & ~_SCORED & _SAMPLES_ROWS & ~all_have("data.mixture", "rewards"),
            "required for RL, unless a workflow or each source gives its own",
        ),
        ValidationRule(
            "rewards",
            ~_OFFLINE & ~_SCORED & given("data.eval") & ~all_have("data.eval", "rewards"),
            "required for data.eval, unless a workflow or each set gives its own",
        ),
        ValidationRule(
            "rewards",
            given("rewards")
            & ~(_SAMPLES_ROWS & ~all_have("data.mixture", "rewards"))
            & ~(given("data.eval") & ~all_have("data.eval", "rewards"))
            & (all_have("data.mixture", "rewards") | all_have("data.eval", "rewards")),
            "would score nothing, since each set has its own in their place; add them to those lists",
        ),
        *(unused(field, _OFFLINE, _NO_REPLIES, stated) for field, stated in for_replies.items()),
        _in_sets("data.mixture", "rewards"),
        *(_in_sets("data.eval", key) for key in for_sets),
        *(
            unused(field, _NO_ENGINES, "the mode learn samples only for data.eval; remove it", stated)
            for field, stated in for_replies.items()
        ),
        unused("algorithm.groupSize", _FROM_BUFFER, "the buffer's writer chose it; remove it"),
        ValidationRule(
            "mode",
            _EVALUATES & among("algorithm.name", "dpo") & ~given("resumeFrom", "evaluation.run"),
            "dpo would hold the model against itself; name what was trained from it in resumeFrom or evaluation.run",
        ),
        *(unused(field, ~_LEARNS, "needs the mode train or learn") for field in _FOR_LEARNING),
        *_both("warmUp", "data.warmUp"),
        *_both("algorithm.expert", "data.expert"),
        unused("warmUp", among("algorithm.name", "sft"), "is SFT itself; remove it"),
        ValidationRule(
            "training.epochs",
            given("training.epochs") & _FILTERS,
            "algorithm.sampling takes more rows in some steps than in others; give steps",
        ),
        unused("evaluation.run", ~_EVALUATES, "needs the mode evaluate"),
        ValidationRule(
            "evaluation.run", given("evaluation.run") & given("resumeFrom"), "give it or resumeFrom, not both"
        ),
        unused(
            "evaluation.everySteps",
            ~(given("data.eval") & _LEARNS),
            "needs data.eval, and the mode train or learn",
            _changed(defaults, "evaluation")["evaluation.everySteps"],
        ),
        ValidationRule(
            "buffer.kind",
            (_GENERATES | _FROM_BUFFER) & ~among("buffer.kind", "files", "sql"),
            "must be files or sql in the modes generate and learn",
        ),
        unused(
            "buffer.kind",
            _OFFLINE | _EVALUATES,
            "only RL's training replies go to a buffer; remove it",
            among("buffer.kind", "files", "sql"),
        ),
        unused(
            "cluster.rollout",
            ~_LEARNS & ~given("resumeFrom", "evaluation.run"),
            "without a trainer to run, the engines take the pods of cluster.trainer; remove it",
        ),
        ValidationRule(
            "model.lora", given("model.lora") & among("training.backend", "megatron"), "needs backend: fsdp"
        ),
        unused(
            "rollout.maxStaleness",
            differs("mode", "train"),
            "needs the mode train, in which generating overlaps learning",
            above("rollout.maxStaleness", 0),
        ),
    )
