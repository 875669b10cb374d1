"""The function in real Bash, with a stand-in for Ray's own command."""

import socket
import subprocess
import time

import pytest

from nrl_operator.manifests import init_container, objects
from nrl_operator.manifests.inputs import Owner, Site
from tests.support.common import spec


@pytest.fixture
def bash(tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\nprintf "<%s>" "$@"\nexit 7\n')
    (tmp_path / "ray").chmod(0o755)

    def start(code, **variables):
        variables |= {
            "PATH": f"{tmp_path}:/usr/bin:/bin",
            init_container.VARIABLE["name"]: init_container.VARIABLE["value"],
        }
        return subprocess.Popen(["bash", "-c", code], env=variables, stdout=subprocess.PIPE, text=True)

    return start


def test_the_init_container_ends_once_the_head_listens(bash):
    with socket.socket() as head:
        head.bind(("127.0.0.1", 0))
        waiting = bash(f"ray health-check --address 127.0.0.1:{head.getsockname()[1]} 2>/dev/null")
        time.sleep(0.7)
        assert waiting.poll() is None
        head.listen()
        assert waiting.communicate(timeout=2)[0] == ""
        assert waiting.returncode == 0


@pytest.mark.parametrize(
    ("code", "variables", "arguments"),
    [
        ("ray start 'a b' ''", {}, "<start><a b><>"),
        ("ray health-check --address a:1", {"RAY_PORT": "6379"}, "<health-check><--address><a:1>"),
        ("SECONDS=120; ray health-check --address a:1", {}, "<health-check><--address><a:1>"),
    ],
)
def test_any_other_call_is_rays_own(bash, code, variables, arguments):
    process = bash(code, **variables)
    assert process.communicate(timeout=5)[0] == arguments
    assert process.returncode == 7


def test_the_kubelet_finds_nothing_in_it_to_expand():
    assert not any(mark in init_container.VARIABLE["value"] for mark in ("$(", "$$"))


@pytest.mark.parametrize(
    ("quick_start", "version", "expected"),
    [
        (True, "v1.32.0", True),
        (True, "v1.31.14-eks-3", False),
        (True, "v1.100.1+k3s1", True),
        (False, "v1.34.3", False),
    ],
)
def test_only_workers_get_it_and_only_where_it_is_wanted_and_works(quick_start, version, expected):
    groups = objects.ray_cluster(
        Owner("a", "b", "c"), spec(), Site(quickStart=quick_start).for_kubernetes(version), 1, "token"
    )["spec"]
    pods = [group["template"]["spec"] for group in (groups["headGroupSpec"], *groups["workerGroupSpecs"])]
    assert [init_container.VARIABLE in pod["containers"][0]["env"] for pod in pods] == [False, expected]
