"""The metrics that are computed from scored groups, and the names of all metrics that a run can have."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from nrl_api.errors import UserError, suggestion
from nrl_api.schema.base import Json
from nrl_api.spec.data import EvalSet
from nrl_api.spec.environment import Environment
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.experience import Group
from nrl_trainer.metrics import stopwatch
from nrl_trainer.rewards.pass_criterion import PassCriterion

_UPDATE_METRICS = ("loss", "gradNorm", "learningRate", "skippedUpdates")
_COMMON_METRICS = (*_UPDATE_METRICS, "rows", "tokens", "tokensPerSecondPerGpu", *stopwatch.METRICS)
_PAIR_METRICS = ("accuracy", "margin")
_OFFLINE_METRICS = {"sft": ("entropy",), "dpo": _PAIR_METRICS, "reward-model": _PAIR_METRICS}
_GROUP_METRICS = ("reward", "rewardStd", "rewardErrors", "rewardErrorShare", "replyTokens", "cutOffShare")
_ONLINE_METRICS = (*_GROUP_METRICS, "equalRewardShare", "entropy", "logprobGap", "cappedShare", "clipShare")
_RECORDED_GROUPS = 2
_RECORDED_EPISODES_PER_GROUP = 4


def group_metrics(groups: Sequence[Group], spec: TrainingSpec) -> dict[str, float]:
    """Returns the mean reward, length and so on, with the mean of each part of the reward and of each data source."""
    episodes = [episode for group in groups for episode in group.episodes]
    values_by_metric: dict[str, list[float]] = {}
    for group in groups:
        if source := source_name(group.prompt.field, spec):
            values_by_metric.setdefault(f"source/{source}/reward", []).extend(group.rewards)
    for episode in episodes:
        for name, value in episode.parts.items():
            values_by_metric.setdefault(f"reward/{name}", []).append(value)
    metrics = {
        "reward": fmean(reward for group in groups for reward in group.rewards),
        "rewardStd": fmean(stdev(group.rewards) if len(group.rewards) > 1 else 0 for group in groups),
        "replyTokens": fmean(episode.num_loss_tokens for episode in episodes),
        "cutOffShare": fmean(episode.truncated for episode in episodes),
    }
    return metrics | {name: fmean(values) for name, values in sorted(values_by_metric.items())}


def without_rewards(metrics: dict[str, float]) -> dict[str, float]:
    """Leaves out the metrics of rewards, for a run in which only a teacher judges the completions."""
    return {name: value for name, value in metrics.items() if not _is_about_rewards(name)}


def _is_about_rewards(metric: str) -> bool:
    return metric.rpartition("/")[2] in ("reward", "rewardStd", "equalRewardShare")


def error_metrics(groups: Sequence[Group], sampled: int) -> dict[str, float]:
    """Counts how many of the `sampled` completions are missing from the scored `groups`."""
    errors = sampled - sum(len(group.episodes) for group in groups)
    return {"rewardErrors": errors, "rewardErrorShare": errors / sampled}


def reports_replays(spec: TrainingSpec) -> bool:
    """Whether each step has the metric `replays`. In any other run, only a step that lost an episode worker has."""
    has_environment = any(isinstance(workflow, Environment) for workflow in spec.workflows.values())
    return spec.has_engines and bool(spec.sandbox_pool or spec.services or has_environment)


def evaluation_metrics(groups: Sequence[Group], rows: int, eval_set: EvalSet, spec: TrainingSpec) -> dict[str, float]:
    """Returns the metrics of an evaluation set of `rows` rows.

    A completion that could not be scored does not pass and earns the least, or errors would raise the results.
    """
    samples = eval_set.samples or 1
    criterion = PassCriterion.of(eval_set, spec)
    pass_counts = [sum(map(criterion.passes, group.episodes)) for group in groups]
    pass_rates = {
        f"pass@{k}": math.fsum(pass_at(k, samples, count) for count in pass_counts) / rows for k in pass_at_ks(eval_set)
    }
    errors = error_metrics(groups, rows * samples)
    rewards = [reward for group in groups for reward in group.rewards]
    rewards += [min(0, *rewards)] * int(errors["rewardErrors"])
    return group_metrics(groups, spec) | {"reward": fmean(rewards)} | pass_rates | errors


def pass_at(k: int, samples: int, passed: int) -> float:
    """Returns the unbiased estimate (Chen et al., 2021) of the chance that one of `k` completions passes."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def pass_at_ks(eval_set: EvalSet) -> list[int]:
    """Returns each k for which the set reports pass@k."""
    return sorted(set(eval_set.pass_at or (1, eval_set.samples or 1)))


def source_name(field: str, spec: TrainingSpec) -> str | None:
    """Returns the name of the mixture's source at `field`, or None if that data set is not in a mixture."""
    for index, source in enumerate(spec.data.mixture or ()):
        if field == f"mixture[{index}]":
            return source.name
    return None


def sample_records(groups: Sequence[Group], spec: TrainingSpec) -> list[Json]:
    """Returns a few of a step's episodes, as `kubectl nrl samples` shows them."""
    records = []
    for group in groups[:_RECORDED_GROUPS]:
        prompt = group.prompt
        for episode in group.episodes[:_RECORDED_EPISODES_PER_GROUP]:
            record = {
                "prompt": prompt.content,
                "completion": episode.text,
                "reward": episode.reward,
                "answer": prompt.columns.get("answer"),
            }
            optional = {
                "parts": episode.parts,
                "messages": episode.messages,
                "source": source_name(prompt.field, spec),
                "extra": episode.extra,
            }
            records.append(record | {key: value for key, value in optional.items() if value})
    return records


def require_known(metric: str, spec: TrainingSpec) -> None:
    """Raises if this run will never have the metric that is to choose its best checkpoint."""
    names = _metric_names(spec)
    # A reward's parts may have any name, since a function can return its own.
    part_prefixes = ("reward/", *(f"eval/{eval_set.name}/reward/" for eval_set in spec.data.eval or ()))
    is_reward_part = spec.algorithm.is_online and metric.startswith(part_prefixes)
    if metric not in names and not is_reward_part:
        raise UserError(f"spec.checkpoints.best.metric: this run has no such metric; {suggestion(metric, names)}")


def _metric_names(spec: TrainingSpec) -> list[str]:
    online = spec.algorithm.is_online
    offline_metrics = _OFFLINE_METRICS.get(spec.algorithm.name, ())
    names = list(_COMMON_METRICS)
    names += _online_metric_names(spec) if online else offline_metrics
    if spec.cluster.trainer.gpus:
        names.append("mfu")
    source_metric = "reward" if online else "loss"
    names += [f"source/{source.name}/{source_metric}" for source in spec.data.mixture or ()]
    if spec.teachers:
        names += ["teacherKl", *(f"source/{source.name}/teacherKl" for source in spec.data.mixture or ())]
    if not spec.has_training_rewards:
        names = [name for name in names if not _is_about_rewards(name)]
    for eval_set in spec.data.eval or ():
        if online:
            eval_metrics = [*_GROUP_METRICS, *(f"pass@{k}" for k in pass_at_ks(eval_set))]
        else:
            eval_metrics = ["loss", *offline_metrics]
        names += [f"eval/{eval_set.name}/{name}" for name in eval_metrics]
    return names


def _online_metric_names(spec: TrainingSpec) -> list[str]:
    algorithm = spec.algorithm
    optional = {
        "staleness": spec.mode == "train",
        "meanStaleness": spec.mode == "train" and bool(spec.rollout.max_staleness),
        "routeMismatchShare": spec.mode == "train" and spec.training.router_replay,
        "replays": reports_replays(spec),
        "keptShare": algorithm.sampling != "all",
        "skippedRowShare": spec.data.curriculum,
        "maskedShare": algorithm.importance_sampling in ("icepop", "dppo"),
        "kl": algorithm.kl.coefficient,
        "overlongPenalty": algorithm.overlong_penalty.share,
        "expertLoss": algorithm.expert,
        "value": algorithm.has_critic,
        "valueLoss": algorithm.has_critic,
        "valueGradNorm": algorithm.has_critic,
    }
    return [*_ONLINE_METRICS, *(name for name, is_reported in optional.items() if is_reported)]
