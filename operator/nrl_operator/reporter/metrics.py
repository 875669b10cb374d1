"""A run's own Prometheus metrics. They go with its head pod."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Gauge

from nrl_api.protocol.events import AttemptSummary
from nrl_api.protocol.progress import step_phases


def run_metrics(summary: AttemptSummary) -> CollectorRegistry:
    """Returns the gauges for one scrape. A value that the run does not report has no series."""
    registry = CollectorRegistry()

    def gauge(name: str, description: str, value: float | None) -> None:
        if value is not None:
            Gauge(f"nrl_run_{name}", description, registry=registry).set(value)

    def labelled_gauge(name: str, description: str, label: str, values: Mapping[str, float]) -> None:
        family = Gauge(f"nrl_run_{name}", description, [label], registry=registry)
        for key, value in values.items():
            family.labels(key).set(value)

    if progress := summary.progress:
        metrics = progress.metrics
        seconds = metrics.get("stepSeconds")
        tokens = metrics.get("tokens")
        tokens_per_second = tokens and seconds and tokens / seconds
        gauge("step", "The last finished step.", progress.step)
        gauge("total_steps", "The step at which the run ends.", progress.total_steps)
        gauge("reward", "The last step's mean reward.", metrics.get("reward"))
        gauge("step_seconds", "The last step's time.", seconds)
        gauge("tokens_per_second", "The last step's prompt and completion tokens, over its time.", tokens_per_second)
        gauge("tokens_per_second_per_gpu", "The same for each of the run's GPUs.", metrics.get("tokensPerSecondPerGpu"))
        gauge("mfu", "The share of the trainer GPUs' peak FLOP/s that the last step used.", metrics.get("mfu"))
        labelled_gauge("phase_seconds", "Where the last step's time went.", "phase", step_phases(metrics))
        labelled_gauge("metric", "All of the last step's metrics.", "name", metrics)
    if summary.evaluations:
        latest = summary.evaluations[-1]
        gauge("evaluated_step", "The step of the last evaluation.", latest.step)
        labelled_gauge("evaluation", "The last evaluation's results.", "name", latest.metrics)
    return registry
