"""A real Ray head, started by the command that KubeRay would put together, in a network namespace of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from e2e.cluster.shell import succeeds
from nrl_operator.manifests.network import OUTSIDE_THE_MESH, POD_IP_VARIABLE
from tests.support import chart
from tests.support.common import CHECKOUT, spec
from tests.support.operator.site_pods import all_pods, containers, ray_groups, site_with, variables

# Ray's processes end with the namespace.
ISOLATED = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
# As on EKS, a pod with IPv6 also has an IPv4 address that only its node knows. The routes lead nowhere.
NETWORK = """
ip link set lo up
ip link add eth0 up type veth peer name other
ip link set other up
ip address add 10.1.0.2/24 dev eth0
ip route add default via 10.1.0.1
case $NRL_POD_IP in *:*) ip address add $NRL_POD_IP/64 dev eth0 nodad; ip -6 route add default via fd00::1;; esac
"""


def kuberay_command(group):
    """Stands in for `BuildPod` in KubeRay's controllers/ray/common/pod.go."""
    parameters = {"dashboard-host": "0.0.0.0"} | group["rayStartParams"]
    flags = " ".join(f"--{name}={value}" for name, value in parameters.items())
    before = "".join(f" {argument}  && " for argument in containers(group["template"])["ray"].get("args", ()))
    assert "ray start" not in before  # KubeRay would then add no command.
    return f"{before}ulimit -n 65536; ray start --head --block {flags}"


@pytest.mark.slow
@pytest.mark.parametrize("pod_ip", ["10.1.0.2", "fd00::2"])
def test_a_head_without_the_client_server_gets_ready_and_runs_a_program(pod_ip):
    if not succeeds(*ISOLATED, "ip", "link"):
        pytest.skip("this needs iproute2, and the right to create namespaces")
    head = ray_groups(site_with(ipv6=":" in pod_ip), spec())["head"]
    script = f'{NETWORK}\nbash -c "$1" >&2 &\npython "$2"'
    command = [
        *ISOLATED,
        "bash",
        "-ec",
        script,
        "-",
        kuberay_command(head),
        CHECKOUT / "tests/support/operator/head_probe.py",
    ]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # The paths of Ray's sockets must be short.
        environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "token",
            "RAY_ADDRESS": "127.0.0.1:6379",  # KubeRay sets this in the head.
            "NRL_POD_IP": pod_ip,
        }
        done = subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, timeout=400, check=True)
    facts = json.loads(done.stdout)
    assert facts["probes"] == [200, 200]
    assert facts["job"] == "SUCCEEDED", facts["log"]
    assert f"at {pod_ip}" in facts["log"]
    assert facts["client"] is False


def test_with_ipv6_every_ray_pod_goes_by_its_own_address():
    for ipv6 in (False, True):
        for group in ray_groups(site_with(ipv6=ipv6), spec()).values():
            environment = variables(containers(group["template"])["ray"])
            assert (group["rayStartParams"].get("node-ip-address") == "$NRL_POD_IP") == ipv6
            assert (environment.get("NRL_POD_IP") == {"fieldRef": {"fieldPath": "status.podIP"}}) == ipv6


def test_a_template_with_a_command_of_its_own_is_left_alone():
    template = {"spec": {"containers": [{"name": "ray", "command": ["source", "/setup.sh"]}]}}
    assert "args" not in containers(all_pods(cluster={"head": {"podTemplate": template}})["head"])["ray"]


def test_the_chart_tells_the_operator_its_address_and_keeps_it_out_of_a_mesh():
    (deployment,) = chart.of_kind("Deployment", chart.template()).values()
    pod = deployment["spec"]["template"]
    assert variables(containers(pod)["operator"])[POD_IP_VARIABLE] == {"fieldRef": {"fieldPath": "status.podIP"}}
    for field, expected in OUTSIDE_THE_MESH.items():
        assert expected.items() <= pod["metadata"][field].items()
