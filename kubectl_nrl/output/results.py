"""A run's numbers, as text."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from kubectl_nrl.output import terminal
from nrl_api.errors import one_line
from nrl_api.protocol.progress import step_phases
from nrl_api.status import Evaluated, Progress

_T = TypeVar("_T")
_PART = "reward/"
_SPEEDS = {"tokensPerSecondPerGpu": "{:,.0f} tokens a second per GPU", "mfu": "MFU {:.1%}"}
_PARTS_IN_A_LINE = 3


def reward_parts(progress: Progress | None) -> dict[str, float]:
    metrics = progress.metrics if progress else {}
    return {name.removeprefix(_PART): value for name, value in metrics.items() if name.startswith(_PART)}


def phases(progress: Progress | None) -> dict[str, float]:
    """Their seconds in the last step, the longest first."""
    metrics = progress.metrics if progress else {}
    timed = step_phases(metrics)
    return {name: timed[name] for name in sorted(timed, key=timed.__getitem__, reverse=True)}


def speed(progress: Progress) -> str:
    """Of the last step. Empty if the run reports neither figure."""
    shown = (form.format(progress.metrics[name]) for name, form in _SPEEDS.items() if name in progress.metrics)
    return ", ".join(shown)


def time_table(seconds: dict[str, float]) -> str:
    total = sum(seconds.values()) or 1
    return terminal.table([[name, f"{each:.2f} s", f"{each / total:.0%}"] for name, each in seconds.items()])


def headline(progress: Progress) -> str | None:
    """The reward, with its first parts if it has several, or else the loss."""
    if "reward" not in progress.metrics:
        return f"loss {progress.metrics['loss']:.4g}" if "loss" in progress.metrics else None
    parts = [f"{one_line(name, 24)} {value:.3f}" for name, value in reward_parts(progress).items()]
    shown = parts[:_PARTS_IN_A_LINE] + ["…"] * (len(parts) > _PARTS_IN_A_LINE)
    return f"reward {progress.metrics['reward']:.3f}" + (f" ({', '.join(shown)})" if len(parts) > 1 else "")


def evaluation_lines(evaluation: Evaluated) -> list[str]:
    """One for each set, with its main results."""
    return [
        f"Evaluation of step {evaluation.step} on {name}: "
        + ", ".join(f"{metric} {value:g}" for metric, value in results.items() if is_main(metric))
        for name, results in by_set(evaluation.metrics).items()
    ]


def evaluation_table(evaluations: Sequence[Evaluated]) -> str:
    """Steps go across, since there are few of them and any number of metrics."""
    columns = [by_set(each.metrics) for each in evaluations]
    rows: list[Sequence[object]] = []
    for name in dict.fromkeys(name for column in columns for name in column):
        results = [column.get(name, {}) for column in columns]
        metrics = sorted(dict.fromkeys(metric for each in results for metric in each), key=lambda m: not is_main(m))
        for metric in metrics:
            rows.append([name, metric, *(f"{each[metric]:g}" if metric in each else None for each in results)])
    return terminal.table([["SET", "METRIC", *(f"STEP {each.step}" for each in evaluations)], *rows]) if rows else ""


def is_main(metric: str) -> bool:
    return metric in ("reward", "loss", "accuracy") or metric.startswith("pass@")


def by_set(metrics: Mapping[str, _T]) -> dict[str, dict[str, _T]]:
    sets: dict[str, dict[str, _T]] = {}
    for name, value in metrics.items():
        match name.split("/", 2):
            case ["eval", held_out, metric]:
                sets.setdefault(held_out, {})[metric] = value
    return sets
