"""The operator's Prometheus metrics."""

from collections import Counter as Tally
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

_OF_A_RUN: dict[str, tuple[str, Callable[[Json], float | None]]] = {
    "attempts": (
        "The number of its latest attempt.",
        lambda status: (status.get("attempts") or [{}])[-1].get("number"),
    ),
    "gpus": ("GPUs that it holds.", lambda status: status.get("usage", {}).get("gpus")),
    "held_seconds": ("Time with workers on nodes.", lambda status: status.get("usage", {}).get("heldSeconds")),
    "goodput": ("The share of that in steps that stay.", lambda status: status.get("usage", {}).get("goodput")),
}


def count(namespace: str, old: Status, new: Status) -> None:
    """For a status that has been written."""
    if new.phase and new.phase is not old.phase:
        TRANSITIONS.labels(new.phase).inc()
    if new.usage:
        GPU_HOURS.labels(namespace).inc(max(0, new.usage.gpu_hours - (old.usage.gpu_hours if old.usage else 0)))
    known = {attempt.number for attempt in old.attempts if attempt.outcome}
    for attempt in new.attempts:
        if attempt.retry_at and attempt.cause and attempt.number not in known:
            RESTARTS.labels(attempt.cause).inc()


class Runs(Collector):
    """Made anew for each scrape, so a run's series go when it ends."""

    def __init__(self, runs: Callable[[], Iterable[Json]]) -> None:
        self._runs = runs

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["namespace", "run"]
        phases = Tally[str]()
        current = GaugeMetricFamily("nrl_run_phase", "1 for the phase of each run.", labels=[*labels, "phase"])
        gauges = {key: GaugeMetricFamily(f"nrl_run_{key}", text, labels=labels) for key, (text, _) in _OF_A_RUN.items()}
        for run in self._runs():
            status = run.get("status", {})
            which = [run["metadata"]["namespace"], run["metadata"]["name"]]
            phases[phase := status.get("phase", Phase.PENDING)] += 1
            if phase not in (Phase.SUCCEEDED, Phase.FAILED):
                current.add_metric([*which, phase], 1)
                for key, (_, read) in _OF_A_RUN.items():
                    if (value := read(status)) is not None:
                        gauges[key].add_metric(which, value)
        total = GaugeMetricFamily("nrl_runs", "RLRuns, by phase.", labels=["phase"])
        for each in Phase:
            total.add_metric([each], phases[each])
        yield from (total, current, *gauges.values())


def page(registry: CollectorRegistry) -> web.Response:
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
