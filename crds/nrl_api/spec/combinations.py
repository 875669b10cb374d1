"""The rules for which parts of a spec go together, by its mode and its algorithm."""

from collections.abc import Iterator

from nrl_api.schema.base import Document, Inapplicable
from nrl_api.schema.cel import (
    ValidationRule,
    above,
    all_have,
    among,
    differs,
    given,
    marked_fields_in_use,
    some_has,
    unused,
)
from nrl_api.schema.markers import Needs, paths_marked
from nrl_api.spec.data import EvalSet, Source
from nrl_api.spec.episodes import WORKFLOW_FIELDS
from nrl_api.spec.modes import Evaluation
from nrl_api.spec.presets import OFFLINE
from nrl_api.spec.teachers import HAS_TEACHER

_USES_OUR_TRAINER = ~given("entrypoint")
_IS_OFFLINE = among("algorithm.name", *OFFLINE)
_MODE_EVALUATE = among("mode", "evaluate")
_MODE_GENERATE = among("mode", "generate")
_MODE_LEARN = among("mode", "learn")
_UPDATES_WEIGHTS = among("mode", "train", "learn")
_SAMPLES_TRAINING_ROWS = among("mode", "train", "generate")
_HAS_TRAINING_ROWS = given("data.train", "data.mixture")
_HAS_SCORER = given("rewards", "workflow.name", "environment")
_DISTILLS = among("algorithm.name", "distill")
_HAS_CHECKPOINT = given("resumeFrom", "evaluation.run", "model.fromRun")
_HAS_NO_ENGINES = _IS_OFFLINE | (_MODE_LEARN & ~given("data.eval"))
RULES_OUT_DELTA_SYNC = (
    ~given("cluster.rollout") | given("model.lora", "rollout.quantization") | among("model.dtype", "float32")
)
_NO_COMPLETIONS = "sft, dpo and reward-model sample no completions; remove it"


def validation_rules(spec_model: type[Document]) -> Iterator[ValidationRule]:
    """Yields the rules in the order in which they are checked. Offline, the first that is broken is reported."""
    yield from _data_rules()
    yield from _reward_rules()
    yield from _rules_without_rollouts(spec_model)
    yield from _training_rules(spec_model)
    yield from _evaluation_rules()
    yield from _buffer_rules()
    yield from _worker_rules()


def _data_rules() -> Iterator[ValidationRule]:
    yield ValidationRule(
        "mode", _IS_OFFLINE & (_MODE_GENERATE | _MODE_LEARN), "generate and learn need an RL algorithm"
    )
    yield ValidationRule(
        "data.train",
        _USES_OUR_TRAINER & given("data") & _SAMPLES_TRAINING_ROWS & ~_HAS_TRAINING_ROWS,
        "required, or else data.mixture",
    )
    yield ValidationRule("data", _USES_OUR_TRAINER & ~given("data") & ~_MODE_LEARN, "required without entrypoint")
    yield ValidationRule(
        "data",
        _MODE_LEARN & _HAS_TRAINING_ROWS,
        "the mode learn takes its rows from the buffer; remove train or mixture",
        Inapplicable(("data.train", "data.mixture"), _MODE_LEARN.holds),
    )
    yield ValidationRule("data.eval", _MODE_EVALUATE & ~given("data.eval"), "required in the mode evaluate")
    yield unused("data.eval", _MODE_GENERATE, "the mode generate changes no weights; use evaluate")
    yield unused(
        "data.curriculum",
        _IS_OFFLINE | differs("mode", "train") | HAS_TEACHER,
        "is only for RL in the mode train, and not with a teacher, who has something to teach on every row; remove it",
    )


def _reward_rules() -> Iterator[ValidationRule]:
    sources_have_own = all_have("data.mixture", "rewards")
    eval_sets_have_own = all_have("data.eval", "rewards")
    sources_are_scored = all_have("data.mixture", "rewards", *WORKFLOW_FIELDS)
    eval_sets_are_scored = all_have("data.eval", "rewards", *WORKFLOW_FIELDS)
    yield ValidationRule(
        "rewards",
        _USES_OUR_TRAINER & ~_IS_OFFLINE & ~_HAS_SCORER & _SAMPLES_TRAINING_ROWS & ~sources_are_scored & ~_DISTILLS,
        "required for RL, unless a workflow or each source gives its own",
    )
    yield ValidationRule(
        "rewards",
        ~_IS_OFFLINE & ~_HAS_SCORER & given("data.eval") & ~eval_sets_are_scored,
        "required for data.eval, unless a workflow or each set gives its own",
    )
    scores_training = _SAMPLES_TRAINING_ROWS & ~sources_have_own
    scores_evaluation = given("data.eval") & ~eval_sets_have_own
    yield ValidationRule(
        "rewards",
        given("rewards") & ~scores_training & ~scores_evaluation & (sources_have_own | eval_sets_have_own),
        "would score nothing, since each set has its own in their place; add them to those lists",
    )


def _rules_without_rollouts(spec_model: type[Document]) -> Iterator[ValidationRule]:
    """Refuses the fields that are marked `Needs.ROLLOUTS` in a run that samples no completions."""
    rollout_fields = marked_fields_in_use(spec_model, Needs.ROLLOUTS)
    for path, is_in_use in rollout_fields.items():
        yield unused(path, _IS_OFFLINE, _NO_COMPLETIONS, is_in_use)
    for list_path, item_model in (("data.mixture", Source), ("data.eval", EvalSet)):
        for key in paths_marked(item_model, Needs.ROLLOUTS):
            yield ValidationRule(
                list_path,
                _IS_OFFLINE & some_has(list_path, key),
                f"has {key}, but {_NO_COMPLETIONS}",
                Inapplicable((f"{list_path}[].{key}",), _IS_OFFLINE.holds),
            )
    for path, is_in_use in rollout_fields.items():
        yield unused(path, _HAS_NO_ENGINES, "the mode learn samples only for data.eval; remove it", is_in_use)
    yield unused("algorithm.groupSize", _MODE_LEARN, "the buffer's writer chose it; remove it")


def _training_rules(spec_model: type[Document]) -> Iterator[ValidationRule]:
    yield ValidationRule(
        "mode",
        _MODE_EVALUATE & among("algorithm.name", "dpo") & ~_HAS_CHECKPOINT,
        "dpo would hold the model against itself; name what was trained from it in resumeFrom or evaluation.run",
    )
    for path, is_in_use in marked_fields_in_use(spec_model, Needs.UPDATES).items():
        yield unused(path, ~_UPDATES_WEIGHTS, "needs the mode train or learn", is_in_use)
    yield unused("cluster.rollout.maxReplicas", differs("mode", "train"), "needs the mode train")
    for feature, data_set in (("warmUp", "data.warmUp"), ("algorithm.expert", "data.expert")):
        yield ValidationRule(feature, given(feature) & ~given(data_set), f"needs {data_set}")
        yield unused(data_set, ~given(feature), f"needs {feature}")
    yield unused("warmUp", among("algorithm.name", "sft"), "is SFT itself; remove it")
    trains_reward_model = among("algorithm.name", "reward-model")
    yield unused("warmUp", trains_reward_model, "a reward model predicts no tokens; run sft by itself first")
    yield unused("model.lora", trains_reward_model, "a reward model is trained whole, with its new head; remove it")


def _evaluation_rules() -> Iterator[ValidationRule]:
    yield unused("evaluation.run", ~_MODE_EVALUATE, "needs the mode evaluate")
    yield ValidationRule(
        "evaluation.run", given("evaluation.run") & given("resumeFrom"), "give it or resumeFrom, not both"
    )
    yield unused(
        "evaluation.everySteps",
        ~(given("data.eval") & _UPDATES_WEIGHTS),
        "needs data.eval, and the mode train or learn",
        differs("evaluation.everySteps", Evaluation.model_fields["every_steps"].default),
    )


def _buffer_rules() -> Iterator[ValidationRule]:
    is_persistent = among("buffer.kind", "files", "sql")
    yield ValidationRule(
        "buffer.kind",
        (_MODE_GENERATE | _MODE_LEARN) & ~is_persistent,
        "must be files or sql in the modes generate and learn",
    )
    yield unused(
        "buffer.kind",
        _IS_OFFLINE | _MODE_EVALUATE,
        "only RL's training completions go to a buffer; remove it",
        is_persistent,
    )


def _worker_rules() -> Iterator[ValidationRule]:
    yield unused(
        "cluster.rollout",
        ~_UPDATES_WEIGHTS & ~_HAS_CHECKPOINT,
        "without a trainer to run, the engines take the pods of cluster.trainer; remove it",
    )
    yield from _quantization_rules()
    yield unused(
        "rollout.weightSync.delta",
        RULES_OUT_DELTA_SYNC,
        "needs cluster.rollout and bfloat16, without LoRA or quantization",
        among("rollout.weightSync.delta", True),
    )
    yield unused(
        "rollout.maxStaleness",
        differs("mode", "train"),
        "needs the mode train, in which generating overlaps learning",
        above("rollout.maxStaleness", 0),
    )


def _quantization_rules() -> Iterator[ValidationRule]:
    has_own_pods = given("cluster.rollout")
    has_gpus = above("cluster.rollout.gpus", 0) | (~has_own_pods & above("cluster.trainer.gpus", 0))
    obstacles = {
        "needs engine: vllm": among("rollout.engine", "transformers"),
        "needs engines with GPUs": ~has_gpus,
        "needs model.dtype: auto or bfloat16": among("model.dtype", "float32"),
        "does not work with model.lora": given("model.lora"),
    }
    for message, is_present in obstacles.items():
        yield ValidationRule("rollout.quantization", given("rollout.quantization") & is_present, message)
