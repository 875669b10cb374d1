"""The operator's Prometheus metrics."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

RUNS = Gauge("nrl_runs", "RLRuns, by phase.", ["phase"])
TRANSITIONS = Counter("nrl_phase_transitions", "Changes of phase, by the new phase.", ["phase"])
RECONCILE_SECONDS = Histogram("nrl_reconcile_seconds", "How long a reconcile takes.")
RECONCILE_ERRORS = Counter("nrl_reconcile_errors", "Reconciles that failed and will be tried again.")


def page(registry: CollectorRegistry) -> web.Response:
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
