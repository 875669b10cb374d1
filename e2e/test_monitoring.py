import json
import math
from pathlib import Path

import pytest

from e2e.cluster import addons, prometheus, tools
from e2e.cluster.shell import CHECKOUT, kubectl, run, until
from e2e.runs import OPERATOR
from tests.support.chart import CHART, of_kind, template
from tests.support.operator import situations

pytestmark = pytest.mark.slow


def test_promtool_passes_the_alerts():
    (rule,) = of_kind("PrometheusRule", template(monitoring={"alerts": True})).values()
    cases = Path(__file__).with_name("alerts_test.yaml")
    assert all(f"alertname: {each['alert']}" in cases.read_text() for each in rule["spec"]["groups"][0]["rules"])
    assert "SUCCESS" in run(prometheus.program("promtool"), "test", "rules", cases)


def test_prometheus_scrapes_both_and_every_panel_has_data(victim):
    objects = template(monitoring={"monitors": True, "dashboard": True})
    dashboard = json.loads(of_kind("ConfigMap", objects)["nrl-dashboard"]["data"]["nrl.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [text.replace("$namespace", "default").replace("$run", "test-watched") for text in queries]
    (mfu_query,) = [text for text in queries if "nrl_run_mfu" in text]
    queries.remove(mfu_query)  # A CPU has no known peak.
    monitors = list(of_kind("PodMonitor", objects).values())
    with addons.other_values(logFormat="json"), prometheus.server(monitors, CHART / "files/alerts.yaml") as query:

        def values(text):
            return [value for each in query(text) if not math.isnan(value := float(each["value"][1]))]

        watched = victim("watched", training={"steps": 300}).apply()
        watched.wait_for_training()
        watched.orders.give("kill_driver")
        watched.wait_for_training(attempt=2)
        until("every panel to have data", lambda: all(map(values, queries)), every=3)
        assert values('nrl_restarts_total{cause="Crashed"}') == values("nrl_leader") == [1]
        assert values('nrl_run_tokens_per_second{namespace="default", run="test-watched"}')[0] > 0
        assert query(mfu_query) == []
        assert not query('ALERTS{alertstate="firing"}')

        lines = watched.kubectl("logs", watched.pod("head"), "--container=reporter").splitlines()
        assert any(each["attempt"] == 2 and "Step " in each["message"] for each in map(json.loads, lines))
        watched.finish()
        lines = kubectl("logs", *OPERATOR, "--tail=-1").splitlines()
        assert watched.name in [each.get("run") for each in map(json.loads, lines)]
        until("the run's series to go", lambda: not query('{run="test-watched"}'), every=3)


@pytest.mark.parametrize(
    ("moment", "health"),
    [("CREATING", "Progressing"), ("RUNNING", "Healthy"), ("STOPPED", "Suspended"), ("HELD", "Degraded")],
)
def test_argo_cds_health_check(moment, health):
    """In Lua itself, and not in Argo CD."""
    status = situations.after(getattr(situations, moment)).status
    conditions = ",".join(f'{{type="{each.type}",status="{each.status}"}}' for each in status.conditions)
    given = f"obj = {{metadata={{generation=1}}, status={{observedGeneration=1, conditions={{{conditions}}}}}}}"
    tools.from_conda("lua", ["lua"])
    script = json.dumps(str(CHECKOUT / "examples/site/argo-cd-health.lua"))
    assert run("lua", "-e", f"{given} print(dofile({script}).status)") == f"{health}\n"
