"""The names of the metrics, and those that scored groups give."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from nrl_api.errors import UserError, suggestion
from nrl_api.schema.base import Json
from nrl_api.spec.data import EvalSet
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.experience import Group
from nrl_trainer.metrics import stopwatch
from nrl_trainer.rewards.pass_criterion import PassCriterion

_OF_UPDATES = ("loss", "gradNorm", "learningRate", "skippedUpdates")
_ALWAYS = (*_OF_UPDATES, "rows", "tokens", "tokensPerSecondPerGpu", *stopwatch.METRICS)
_OFFLINE = {"sft": ("entropy",), "dpo": ("accuracy", "margin")}
_OF_GROUPS = ("reward", "rewardStd", "rewardErrors", "rewardErrorShare", "replyTokens", "cutOffShare")
_ONLINE = (*_OF_GROUPS, "equalRewardShare", "entropy", "logprobGap", "cappedShare", "clipShare")
_SAMPLES_KEPT = 4


def group_metrics(groups: Sequence[Group], spec: TrainingSpec) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    curves: dict[str, list[float]] = {}
    for group in groups:
        if source := source_name(group.prompt.field, spec):
            curves.setdefault(f"source/{source}/reward", []).extend(group.rewards)
        for name, value in (part for episode in group.episodes for part in episode.parts.items()):
            curves.setdefault(f"reward/{name}", []).append(value)
    return {
        "reward": fmean(reward for group in groups for reward in group.rewards),
        "rewardStd": fmean(stdev(group.rewards) if len(group.rewards) > 1 else 0 for group in groups),
        "replyTokens": fmean(episode.num_loss_tokens for episode in episodes),
        "cutOffShare": fmean(episode.truncated for episode in episodes),
    } | {name: fmean(values) for name, values in sorted(curves.items())}


def error_metrics(groups: Sequence[Group], sampled: int) -> dict[str, float]:
    """Of the `sampled` completions, those that are not in the scored `groups`."""
    errors = sampled - sum(len(group.episodes) for group in groups)
    return {"rewardErrors": errors, "rewardErrorShare": errors / sampled}


def evaluation_metrics(groups: Sequence[Group], rows: int, held_out: EvalSet, spec: TrainingSpec) -> dict[str, float]:
    """A completion that could not be scored does not pass and earns the least, or errors would raise the results."""
    samples = held_out.samples or 1
    test = PassCriterion.of(held_out, spec)
    passed = [sum(map(test.passes, group.episodes)) for group in groups]
    pass_rates = {
        f"pass@{k}": math.fsum(pass_at(k, samples, count) for count in passed) / rows for k in pass_at_ks(held_out)
    }
    errors = error_metrics(groups, rows * samples)
    rewards = [reward for group in groups for reward in group.rewards]
    rewards += [min(0, *rewards)] * int(errors["rewardErrors"])
    return group_metrics(groups, spec) | {"reward": fmean(rewards)} | pass_rates | errors


def pass_at(k: int, samples: int, passed: int) -> float:
    """The unbiased estimate (Chen et al., 2021) that one of `k` replies passes."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def pass_at_ks(held_out: EvalSet) -> list[int]:
    return sorted(set(held_out.pass_at or (1, held_out.samples or 1)))


def source_name(field: str, spec: TrainingSpec) -> str | None:
    return next((each.name for at, each in enumerate(spec.data.mixture or ()) if field == f"mixture[{at}]"), None)


def sample_records(groups: Sequence[Group], spec: TrainingSpec) -> list[Json]:
    """A few, for people to read."""
    found = []
    for group in groups[:2]:
        prompt = group.prompt
        for each in group.episodes[:_SAMPLES_KEPT]:
            more = {"parts": each.parts, "messages": each.messages, "source": source_name(prompt.field, spec)}
            more["extra"] = each.extra
            usual = {"prompt": prompt.content, "completion": each.text, "reward": each.reward}
            found.append(usual | {"answer": prompt.columns.get("answer")} | {k: v for k, v in more.items() if v})
    return found


def _of_the_parts(spec: TrainingSpec) -> list[str]:
    algorithm = spec.algorithm
    optional = {
        "staleness": spec.mode == "train",
        "keptShare": algorithm.sampling != "all",
        "maskedShare": algorithm.importance_sampling in ("icepop", "dppo"),
        "kl": algorithm.kl.coefficient,
        "overlongPenalty": algorithm.overlong_penalty.share,
        "expertLoss": algorithm.expert,
    } | dict.fromkeys(("value", "valueLoss", "valueGradNorm"), algorithm.has_critic)
    return [*_ONLINE, *(name for name, there in optional.items() if there)]


def require_known(metric: str, spec: TrainingSpec) -> None:
    """A reward's parts may have any name, since a function can return its own."""
    online = spec.algorithm.is_online
    offline = _OFFLINE.get(spec.algorithm.name, ())
    known = [*_ALWAYS, *(_of_the_parts(spec) if online else offline)]
    known += ["mfu"] if spec.cluster.trainer.gpus else []
    known += [f"source/{each.name}/{'reward' if online else 'loss'}" for each in spec.data.mixture or ()]
    scored = [""]
    for each in spec.data.eval or ():
        names = (*_OF_GROUPS, *(f"pass@{k}" for k in pass_at_ks(each))) if online else ("loss", *offline)
        known += [f"eval/{each.name}/{name}" for name in names]
        scored.append(f"eval/{each.name}/")
    if metric not in known and not (online and metric.startswith(tuple(f"{each}reward/" for each in scored))):
        raise UserError(f"spec.checkpoints.best.metric: this run has no such metric; {suggestion(metric, known)}")
