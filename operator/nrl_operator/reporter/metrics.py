"""A run's own Prometheus metrics. They go with its head pod."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Gauge

from nrl_api.protocol.events import AttemptSummary
from nrl_api.protocol.progress import step_phases


def figures_of(summary: AttemptSummary) -> CollectorRegistry:
    registry = CollectorRegistry()

    def gauge(name: str, text: str, value: float | None) -> None:
        if value is not None:
            Gauge(f"nrl_run_{name}", text, registry=registry).set(value)

    def gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> None:
        family = Gauge(f"nrl_run_{name}", text, [label], registry=registry)
        for key, value in values.items():
            family.labels(key).set(value)

    if progress := summary.progress:
        last = progress.metrics
        seconds = last.get("stepSeconds")
        tokens = last.get("tokens")
        phases = step_phases(last)
        gauge("step", "The last finished step.", progress.step)
        gauge("total_steps", "The step at which the run ends.", progress.total_steps)
        gauge("reward", "That step's mean reward.", last.get("reward"))
        gauge("step_seconds", "Its time.", seconds)
        gauge(
            "tokens_per_second", "Its tokens, of prompts and replies, by that.", tokens and seconds and tokens / seconds
        )
        gauge("tokens_per_second_per_gpu", "The same for each of the run's GPUs.", last.get("tokensPerSecondPerGpu"))
        gauge("mfu", "The share of the trainer GPUs' peak FLOP/s that its learning used.", last.get("mfu"))
        gauges("phase_seconds", "Where its time went.", "phase", phases)
        gauges("metric", "All of its metrics.", "name", last)
    if summary.evaluations:
        latest = summary.evaluations[-1]
        gauge("evaluated_step", "The step of the last evaluation.", latest.step)
        gauges("evaluation", "The last evaluation's results.", "name", latest.metrics)
    return registry
