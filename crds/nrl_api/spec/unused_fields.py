"""Finds the fields that are valid, and that a run of this kind never reads.

They are warned of and not refused, since one manifest may serve several modes through `--set mode=…`.
"""

from collections.abc import Iterator

from nrl_api.schema.cel import leaves
from nrl_api.schema.markers import UsedBy, paths_marked
from nrl_api.spec.algorithm import Algorithm
from nrl_api.spec.data import Data
from nrl_api.spec.recovery import Checkpoints, ResumeFrom
from nrl_api.spec.rollout import Rollout
from nrl_api.spec.root import Spec
from nrl_api.spec.training import Training
from nrl_api.spec.training_spec import TrainingSpec


def warnings(spec: Spec) -> list[str]:
    """Returns a line for each field that has another value than its default, and no effect."""
    if not isinstance(spec, TrainingSpec):
        return []  # A program's spec is refused if it has any of the trainer's fields.
    changed = _changed_fields(spec)
    reasons: dict[str, str] = {}
    for fields, reason in _unread(spec):
        for field in fields:
            if any(f"{path}.".startswith(f"{field}.") for path in changed):
                reasons.setdefault(field, reason)
    return [f"spec.{field}: has no effect, since {reason}" for field, reason in reasons.items()]


def _unread(spec: TrainingSpec) -> Iterator[tuple[list[str], str]]:
    """Yields the groups of fields that this run does not read, each with the reason."""
    algorithm = spec.algorithm
    mode = f"the mode {spec.mode}"
    if not spec.learns:
        yield paths_marked(Spec, UsedBy.OPTIMIZER), f"{mode} changes no weights"
    if not spec.learns and algorithm.is_online:
        yield paths_marked(Spec, UsedBy.RL_LOSS), f"{mode} changes no weights"
    if spec.mode == "evaluate":
        yield paths_marked(Spec, UsedBy.STEPS), f"{mode} takes no steps, and measures only data.eval"
    if spec.mode == "evaluate" and algorithm.is_online:
        yield ["training.batchSize"], f"{mode} takes no steps, and measures only data.eval"
    if not spec.has_train_workers:
        yield (
            paths_marked(Spec, UsedBy.TRAIN_WORKERS),
            f"{mode} starts only engines, unless it has a checkpoint to load",
        )
    if not spec.data.sets:
        yield paths_marked(Spec, UsedBy.DATA_SETS), "the run has no data set, and the buffer's rows are tokens already"
    if spec.data.overlong == "truncate" and algorithm.is_online and not (spec.data.warm_up or spec.data.expert):
        yield ["data.overlong"], "truncate cuts only demonstrations and pairs; for prompts, use truncate-left"
    has_one_update = algorithm.updates.passes * algorithm.updates.mini_batches == 1
    if has_one_update and "loss" not in algorithm.functions and not spec.model.has_dropout:
        yield ["algorithm.clip"], "the ratio is 1 in a step's only update; raise algorithm.updates.miniBatches"
    if not spec.has_training_rewards:
        yield ["algorithm.advantage"], "the run has no rewards to compare"
    if algorithm.advantage == "none":
        reward_terms = ["algorithm.overlongPenalty", "algorithm.discount", "algorithm.kl.inReward"]
        yield reward_terms, "algorithm.advantage is none, so no reward is learned from"
    if algorithm.kl.in_reward:
        yield ["algorithm.kl.ratioWeighted"], "a penalty in the reward has no gradient of its own"
    if not (spec.learns and spec.data.eval):
        yield ["evaluation.atStart", "evaluation.atEnd"], "the run does not both learn and have data.eval"
    if not spec.checkpoints.keep_best:
        yield ["checkpoints.bestCount"], "checkpoints.keepBest is false"
    if spec.training.schedule and not spec.training.schedule.warm_up_steps:
        yield ["training.schedule.startShare"], "training.schedule.warmUpSteps is 0"
    if not spec.cluster.gpus or spec.mode == "evaluate":
        yield ["monitors.gpus"], "the run takes no steps on GPUs"
    if not (spec.data.train or spec.data.mixture or spec.data.warm_up or spec.data.expert):
        yield ["data.shuffle"], "the run has no rows to train on, and evaluation sets keep their order"


def _changed_fields(spec: TrainingSpec) -> list[str]:
    """Returns the paths of the fields that differ from their defaults, which the API server fills in."""
    preset = Algorithm(name=spec.algorithm.name)
    if not spec.has_training_rewards:
        preset.learn_without_rewards()
    preset.fit_mini_batches(spec.training.batch_size, spec.algorithm.samples_per_row)
    sections = {
        "algorithm": preset,
        "data": Data(),
        "training": Training().with_defaults_for(spec.model),
        "rollout": Rollout(),
        "checkpoints": Checkpoints(),
        "resumeFrom": ResumeFrom(path="any"),
    }
    defaults = leaves({name: section.model_dump(mode="json", by_alias=True) for name, section in sections.items()})
    return [path for path, value in leaves(spec.document()).items() if value != defaults.get(path)]
