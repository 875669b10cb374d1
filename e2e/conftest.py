"""The cluster that all tests here share, and fixtures that make runs on it."""

import os
import shutil
import warnings
from functools import partial

import pytest

from e2e.chaos_runs import ChaosRun
from e2e.cluster import lifecycle, providers
from e2e.cluster.shell import WORKSPACE, ClusterUnavailable, kubectl
from e2e.runs import PROJECT, RunHandle
from tests.support.common import tiny_project, tiny_run


@pytest.fixture(scope="package", autouse=True)
def cluster():
    """Brings up one cluster for all tests. It stays up afterwards only if it was up before."""
    was_up = False
    try:
        was_up = lifecycle.running()
        lifecycle.up()
        shutil.rmtree(WORKSPACE / PROJECT, ignore_errors=True)
        tiny_project(WORKSPACE / PROJECT)
        yield
    except ClusterUnavailable as reason:
        message = f"NO CLUSTER TEST RAN: {reason}"
        if providers.expected_to_work() or os.environ.get("NRL_REQUIRE_CLUSTER"):
            pytest.fail(message, pytrace=False)
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    finally:
        if not was_up:
            lifecycle.down()


@pytest.fixture
def new_run(tmp_path):
    """Makes manifests of tiny runs, and deletes those runs afterwards."""
    runs = []

    def make(name, namespace="default", run_class=RunHandle, **changes):
        small = {"cpu": "100m"}
        base = {"rewards": [{"name": f"{PROJECT}.graders:vowels"}], "cluster": {"head": small, "trainer": small}}
        document = tiny_run(f"test-{name}", PROJECT, **base)
        runs.append(run_class(tmp_path, namespace, document, changes))
        return runs[-1]

    yield make
    for run in runs:
        print(run.kubectl("get", "rlrun", run.name, "--ignore-not-found", "--output=jsonpath={.status}"))
        run.kubectl("delete", "rlrun", run.name, "--ignore-not-found")
    assert "Traceback" not in kubectl("logs", "--namespace=nrl-system", "deployment/nrl-operator")


@pytest.fixture
def new_chaos_run(new_run):
    """Like `new_run`, but makes long runs that faults can be injected into."""
    return partial(new_run, run_class=ChaosRun)
