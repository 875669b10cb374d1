"""The operator's Prometheus metrics."""

import collections
from collections.abc import Callable, Iterable, Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nrl_api.causes import Cause
from nrl_api.schema.base import Json
from nrl_api.status import Phase, Status

TRANSITIONS = Counter("nrl_phase_transitions", "Changes of phase, by the new phase.", ["phase"])
RESTARTS = Counter("nrl_restarts", "Attempts that ended and were to be followed by another, by cause.", ["cause"])
GPU_HOURS = Counter("nrl_gpu_hours", "GPU-hours that runs have held.", ["namespace"])
RECONCILE_SECONDS = Histogram("nrl_reconcile_seconds", "How long a reconcile takes.")
RECONCILE_ERRORS = Counter("nrl_reconcile_errors", "Reconciles that failed and will be tried again.")
QUEUE_DEPTH = Gauge("nrl_work_queue_depth", "Reconciles that wait for their turn.")
LEADER = Gauge("nrl_leader", "1 in the replica that acts.")
for _cause in Cause:  # `increase` misses the first count of a series that begins at 1.
    RESTARTS.labels(_cause)

_RUN_GAUGES = {
    "nrl_run_attempts": "The number of the run's latest attempt.",
    "nrl_run_gpus": "GPUs that the run holds.",
    "nrl_run_held_seconds": "Time in which the run had workers on nodes.",
    "nrl_run_goodput": "The share of that time that went into steps that stay.",
}


def count_status_change(namespace: str, old: Status, new: Status) -> None:
    """Updates the counters after a status has been written."""
    if new.phase and new.phase is not old.phase:
        TRANSITIONS.labels(new.phase).inc()
    if new.usage:
        old_gpu_hours = old.usage.gpu_hours if old.usage else 0
        GPU_HOURS.labels(namespace).inc(max(0, new.usage.gpu_hours - old_gpu_hours))
    already_ended = {attempt.number for attempt in old.attempts if attempt.outcome}
    for attempt in new.attempts:
        if attempt.retry_at and attempt.cause and attempt.number not in already_ended:
            RESTARTS.labels(attempt.cause).inc()


class RunsCollector(Collector):
    """The gauges of each run. They are made anew for each scrape, so a run's series go when it ends."""

    def __init__(self, list_runs: Callable[[], Iterable[Json]]) -> None:
        self._list_runs = list_runs

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["namespace", "run"]
        phase_gauge = GaugeMetricFamily("nrl_run_phase", "1 for the phase of each run.", labels=[*labels, "phase"])
        gauges = {name: GaugeMetricFamily(name, text, labels=labels) for name, text in _RUN_GAUGES.items()}
        runs_by_phase = collections.Counter[str]()
        for run in self._list_runs():
            status = run.get("status", {})
            phase = status.get("phase", Phase.PENDING)
            runs_by_phase[phase] += 1
            if phase in (Phase.SUCCEEDED, Phase.FAILED):
                continue
            label_values = [run["metadata"]["namespace"], run["metadata"]["name"]]
            phase_gauge.add_metric([*label_values, phase], 1)
            for name, value in _run_gauge_values(status).items():
                if value is not None:
                    gauges[name].add_metric(label_values, value)

        totals = GaugeMetricFamily("nrl_runs", "RLRuns, by phase.", labels=["phase"])
        for phase in Phase:
            totals.add_metric([phase], runs_by_phase[phase])
        yield totals
        yield phase_gauge
        yield from gauges.values()


def _run_gauge_values(status: Json) -> dict[str, float | None]:
    attempts = status.get("attempts")
    usage = status.get("usage", {})
    return {
        "nrl_run_attempts": attempts[-1].get("number") if attempts else None,
        "nrl_run_gpus": usage.get("gpus"),
        "nrl_run_held_seconds": usage.get("heldSeconds"),
        "nrl_run_goodput": usage.get("goodput"),
    }


def scrape_response(registry: CollectorRegistry) -> web.Response:
    """Returns the response to `GET /metrics`."""
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
