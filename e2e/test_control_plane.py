"""Trouble between the operator, the API server and a healthy run, which must change nothing."""

import json
import time

import pytest

from e2e.chaos_runs import causes
from e2e.cluster.faults import paused_api_server
from e2e.cluster.shell import kubectl
from e2e.runs import OPERATOR_DEPLOYMENT, wait_for_operator

pytestmark = pytest.mark.slow
_FREEZE = """
import psutil, time
targets = []
for process in psutil.process_iter():
    command = process.cmdline()
    is_ours = process.pid == psutil.Process().pid or "psutil" in " ".join(command)
    if {words!r} in " ".join(command[:4]) and not is_ours:
        targets.append(process)
assert targets
for process in targets:
    process.suspend()
time.sleep(25)
for process in targets:
    process.resume()
"""


def test_a_frozen_dashboard_reporter_or_api_server_fails_nothing(new_chaos_run):
    run = new_chaos_run("frozen", training={"steps": 200}).apply()
    run.wait_for_training()
    pods = set(run.pods())
    follower = run.start_nrl("logs", run.name, "-f")
    for words in ("ray/dashboard/dashboard.py", "nrl_operator.reporter"):
        run.kubectl("exec", run.pod("head"), "--container=ray", "--", "python", "-c", _FREEZE.format(words=words))
        run.wait_for_more_steps()
    with paused_api_server():
        time.sleep(70)
    run.wait_for_more_steps()
    assert set(run.pods()) == pods
    assert causes(run.finish()) == [None]
    assert follower.communicate(timeout=90)[0] == run.directory.log(1).read_text()


@pytest.mark.timeout(1500)
def test_a_quiet_quarter_of_an_hour_in_which_the_operators_token_expires(new_chaos_run):
    """Ten minutes is the shortest life that a token can have."""
    sources = [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 600}},
        {"configMap": {"name": "kube-root-ca.crt"}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]
    mount = {"name": "short-token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
    pod = {
        "volumes": [{"name": "short-token", "projected": {"sources": sources}}],
        "containers": [{"name": "operator", "volumeMounts": [mount]}],
    }
    kubectl("patch", *OPERATOR_DEPLOYMENT, f"--patch={json.dumps({'spec': {'template': {'spec': pod}}})}")
    try:
        wait_for_operator()
        run = new_chaos_run("quiet").apply()
        run.wait_for_training()
        follower = run.start_nrl("logs", run.name, "-f")
        (run.orders.folder / "hold").touch()
        time.sleep(16 * 60)
        assert causes(run.finish()) == [None]
        assert follower.communicate(timeout=90)[0] == run.directory.log(1).read_text()
        new_chaos_run("noticed", suspend=True).apply().wait_for_message("Created with spec.suspend")
    finally:
        kubectl("rollout", "undo", *OPERATOR_DEPLOYMENT)
        wait_for_operator()
