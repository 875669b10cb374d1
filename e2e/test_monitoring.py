"""Our metrics, alerts and dashboard in the real Prometheus, and the health check for Argo CD."""

import json
import math
from pathlib import Path

import pytest

from e2e.cluster import addons, control_plane, prometheus, tools
from e2e.cluster.shell import CHECKOUT, kubectl, run, until
from e2e.runs import OPERATOR_PODS
from tests.support.chart import CHART, of_kind, template
from tests.support.operator import situations

pytestmark = pytest.mark.slow


def test_promtool_passes_the_alerts():
    (rule,) = of_kind("PrometheusRule", template(monitoring={"alerts": True})).values()
    cases = Path(__file__).with_name("alerts_test.yaml")
    assert all(f"alertname: {alert['alert']}" in cases.read_text() for alert in rule["spec"]["groups"][0]["rules"])
    assert "SUCCESS" in run(prometheus.program("promtool"), "test", "rules", cases)


def test_prometheus_scrapes_both_and_every_panel_has_data(new_chaos_run):
    objects = template(monitoring={"monitors": True, "dashboard": True})
    dashboard = json.loads(of_kind("ConfigMap", objects)["nrl-dashboard"]["data"]["nrl.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [text.replace("$namespace", "default").replace("$run", "test-watched") for text in queries]
    (mfu_query,) = [text for text in queries if "nrl_run_mfu" in text]
    queries.remove(mfu_query)  # A CPU has no known peak.
    monitors = list(of_kind("PodMonitor", objects).values())
    # The cluster enforces NetworkPolicies, and this Prometheus runs beside the API server and not in a pod.
    policy = {"prometheus": [{"ipBlock": {"cidr": f"{control_plane.ADDRESS}/32"}}]}
    with (
        addons.changed_values(logFormat="json", networkPolicy=policy),
        prometheus.server(monitors, CHART / "files/alerts.yaml") as query,
    ):

        def values(text):
            numbers = [float(series["value"][1]) for series in query(text)]
            return [number for number in numbers if not math.isnan(number)]

        chaos_run = new_chaos_run("watched", training={"steps": 300}).apply()
        chaos_run.wait_for_training()
        chaos_run.orders.give("kill_driver")
        chaos_run.wait_for_training(attempt=2)
        until("every panel to have data", lambda: all(map(values, queries)), every=3)
        assert values('nrl_restarts_total{cause="Crashed"}') == values("nrl_leader") == [1]
        assert values('nrl_run_tokens_per_second{namespace="default", run="test-watched"}')[0] > 0
        assert query(mfu_query) == []
        assert not query('ALERTS{alertstate="firing"}')

        lines = chaos_run.kubectl("logs", chaos_run.pod("head"), "--container=reporter").splitlines()
        assert any(record["attempt"] == 2 and "Step " in record["message"] for record in map(json.loads, lines))
        chaos_run.finish()
        lines = kubectl("logs", *OPERATOR_PODS, "--tail=-1").splitlines()
        assert chaos_run.name in [record.get("run") for record in map(json.loads, lines)]
        until("the run's series to go", lambda: not query('{run="test-watched"}'), every=3)


@pytest.mark.parametrize(
    ("moment", "health"),
    [("CREATING", "Progressing"), ("RUNNING", "Healthy"), ("STOPPED", "Suspended"), ("HELD", "Degraded")],
)
def test_argo_cds_health_check(moment, health):
    """It runs in Lua itself, and not in Argo CD."""
    status = situations.after(getattr(situations, moment)).status
    conditions = ",".join(f'{{type="{condition.type}",status="{condition.status}"}}' for condition in status.conditions)
    lua_object = f"obj = {{metadata={{generation=1}}, status={{observedGeneration=1, conditions={{{conditions}}}}}}}"
    tools.from_conda("lua", ["lua"])
    script = json.dumps(str(CHECKOUT / "examples/site/argo-cd-health.lua"))
    assert run("lua", "-e", f"{lua_object} print(dofile({script}).status)") == f"{health}\n"
