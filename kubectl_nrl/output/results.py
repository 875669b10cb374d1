"""Formats a run's metrics and evaluations."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from kubectl_nrl.output import terminal
from nrl_api.errors import one_line
from nrl_api.protocol.progress import step_phases
from nrl_api.status import WARNING_TYPES, Evaluated, Progress, Status

_T = TypeVar("_T")
REWARD_PART_PREFIX = "reward/"
_SPEED_FORMATS = {"tokensPerSecondPerGpu": "{:,.0f} tokens a second per GPU", "mfu": "MFU {:.1%}"}
_MAX_PARTS_IN_HEADLINE = 3


def warnings(status: Status) -> dict[str, str]:
    """Returns the message of each warning condition that is true, by the condition's type."""
    return {
        condition.type: condition.message
        for condition in status.conditions
        if condition.type in WARNING_TYPES and condition.status == "True"
    }


def reward_parts(progress: Progress | None) -> dict[str, float]:
    """Returns the value of each reward function in the last step, by its label."""
    metrics = progress.metrics if progress else {}
    return {
        name.removeprefix(REWARD_PART_PREFIX): value
        for name, value in metrics.items()
        if name.startswith(REWARD_PART_PREFIX)
    }


def phase_seconds(progress: Progress | None) -> dict[str, float]:
    """Returns the seconds that each phase of the last step took, the longest first."""
    seconds = step_phases(progress.metrics if progress else {})
    return dict(sorted(seconds.items(), key=lambda item: item[1], reverse=True))


def speed(progress: Progress) -> str:
    """Returns the throughput and the MFU of the last step. It is empty if the run reports neither."""
    metrics = progress.metrics
    return ", ".join(template.format(metrics[name]) for name, template in _SPEED_FORMATS.items() if name in metrics)


def time_table(seconds_by_phase: dict[str, float]) -> str:
    """Returns a table of each phase's time and its share of the whole."""
    total = sum(seconds_by_phase.values()) or 1
    rows = [[phase, f"{seconds:.2f} s", f"{seconds / total:.0%}"] for phase, seconds in seconds_by_phase.items()]
    return terminal.table(rows)


def headline(progress: Progress) -> str | None:
    """Returns the reward, with its first parts if it has several, or else the loss."""
    metrics = progress.metrics
    if "reward" not in metrics:
        return f"loss {metrics['loss']:.4g}" if "loss" in metrics else None
    reward = f"reward {metrics['reward']:.3f}"
    parts = [f"{one_line(name, 24)} {value:.3f}" for name, value in reward_parts(progress).items()]
    if len(parts) <= 1:
        return reward
    if len(parts) > _MAX_PARTS_IN_HEADLINE:
        parts[_MAX_PARTS_IN_HEADLINE:] = ["…"]
    return f"{reward} ({', '.join(parts)})"


def evaluation_lines(evaluation: Evaluated) -> list[str]:
    """Returns a line for each evaluation set, with its main metrics."""
    lines = []
    for set_name, metrics in by_set(evaluation.metrics).items():
        main_metrics = ", ".join(f"{metric} {value:g}" for metric, value in metrics.items() if is_main(metric))
        lines.append(f"Evaluation of step {evaluation.step} on {set_name}: {main_metrics}")
    return lines


def evaluation_table(evaluations: Sequence[Evaluated]) -> str:
    """Returns a table with a column for each step, since there are few steps and any number of metrics."""
    columns = [by_set(evaluation.metrics) for evaluation in evaluations]
    rows: list[Sequence[object]] = []
    for set_name in dict.fromkeys(name for column in columns for name in column):
        metrics_by_step = [column.get(set_name, {}) for column in columns]
        metric_names = dict.fromkeys(name for metrics in metrics_by_step for name in metrics)
        for metric in sorted(metric_names, key=lambda name: not is_main(name)):
            values = [f"{metrics[metric]:g}" if metric in metrics else None for metrics in metrics_by_step]
            rows.append([set_name, metric, *values])
    if not rows:
        return ""
    headings = ["SET", "METRIC", *(f"STEP {evaluation.step}" for evaluation in evaluations)]
    return terminal.table([headings, *rows])


def is_main(metric: str) -> bool:
    """Whether an evaluation's metric says how good the model is, and so is shown first."""
    return metric in ("reward", "loss", "accuracy") or metric.startswith("pass@")


def by_set(metrics: Mapping[str, _T]) -> dict[str, dict[str, _T]]:
    """Groups the metrics named `eval/SET/METRIC` by their sets, and leaves out all others."""
    sets: dict[str, dict[str, _T]] = {}
    for name, value in metrics.items():
        match name.split("/", 2):
            case ["eval", set_name, metric]:
                sets.setdefault(set_name, {})[metric] = value
    return sets
