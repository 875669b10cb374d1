"""Isolation on a cluster that enforces NetworkPolicies. Every server that is tried here is started by the test."""

import pytest

from e2e.cluster.faults import outside_server
from e2e.cluster.shell import until
from e2e.runs import operator_image
from tests.support.common import AS_PROGRAM

pytestmark = pytest.mark.slow
CONNECT = """
import socket, sys, urllib.parse
address = urllib.parse.urlsplit(sys.argv[1])
with socket.socket() as connection:
    connection.settimeout(10)
    print(connection.connect_ex((address.hostname, address.port)) == 0)
"""


def reaches(run, pod, url):
    return run.kubectl("exec", pod, "--", "python", "-c", CONNECT, url).strip() == "True"


def address(run, pod, port):
    return f"http://{run.pods()[pod]['status']['podIP']}:{port}"


@pytest.mark.timeout(1200)
def test_runs_cannot_reach_each_other_and_a_service_reaches_nothing(new_chaos_run):
    server = {"image": operator_image(), "port": 8000, "cpu": "10m", "command": ["python", "-m", "http.server"]}
    services = [server | {"name": "closed"}, server | {"name": "open", "allowEgress": True}]
    idle = AS_PROGRAM | {"entrypoint": ["sleep", "1000"]}
    ours = new_chaos_run("ours", services=services, **idle).apply()
    ours.wait_for_phase("Running")  # One at a time, since two Rays that start together can starve two cores.
    theirs = new_chaos_run("theirs", **idle).apply()
    theirs.wait_for_phase("Running")
    trainer = ours.pod("trainer")
    closed_service, open_service = sorted(ours.pods("service"))

    for port in (6379, 8265, 8790):  # Ray's GCS and dashboard, and the reporter.
        assert reaches(ours, trainer, address(ours, ours.pod("head"), port))
        assert reaches(theirs, theirs.pod("trainer"), address(theirs, theirs.pod("head"), port))
        assert not reaches(ours, trainer, address(theirs, theirs.pod("head"), port))
    assert reaches(ours, trainer, address(ours, closed_service, 8000))
    assert not reaches(theirs, theirs.pod("trainer"), address(ours, closed_service, 8000))
    assert not reaches(ours, open_service, address(ours, ours.pod("head"), 8265))

    with outside_server() as url:
        until("the server outside", lambda: reaches(ours, trainer, url))
        assert reaches(ours, open_service, url)
        assert not reaches(ours, closed_service, url)
