"""What a platform team does to the operator while runs go on."""

import shutil
import time

import pytest

from e2e.chaos_runs import causes
from e2e.cluster import addons, lifecycle
from e2e.cluster.faults import destroy_pod
from e2e.cluster.shell import kubectl, until
from e2e.runs import OPERATOR_DEPLOYMENT, OPERATOR_NAMESPACE_FLAG, OPERATOR_PODS, wait_for_operator
from tests.support.chart import CHART
from tests.support.common import AS_PROGRAM

pytestmark = pytest.mark.slow


def leader():
    return kubectl("get", "lease/nrl-operator", OPERATOR_NAMESPACE_FLAG, "--output=jsonpath={.spec.holderIdentity}")


def container_ids(run):
    pods = run.pods().values()
    return {container["containerID"] for pod in pods for container in pod["status"]["containerStatuses"]}


@pytest.mark.timeout(1200)
def test_an_upgrade_and_a_leaders_death_restart_no_pod(new_chaos_run, tmp_path):
    older = shutil.copytree(CHART, tmp_path / "older")
    (older / "templates/crd.yaml").write_text(
        (CHART / "templates/crd.yaml").read_text().replace("name: Phase", "name: Old")
    )
    addons.helm("upgrade", "nrl", older, "--reuse-values", "--wait")
    run = new_chaos_run("upgraded", training={"steps": 400}).apply()
    run.wait_for_training()
    before = container_ids(run)
    with addons.changed_values(
        operator={"replicas": 2}, watchNamespaces=["default"], images={"trainerCpu": "localhost/newer:1"}
    ):
        assert "Phase" in kubectl("get", "crd/rlruns.nrl.dev", "--output=jsonpath={..additionalPrinterColumns}")
        run.wait_for_more_steps()
        first = leader()
        died_at = time.monotonic()
        destroy_pod(addons.OPERATOR_NAMESPACE, first)
        until("another leader", lambda: leader() != first)
        print(f"Another replica had the Lease after {time.monotonic() - died_at:.0f} s")
        run.wait_for_more_steps()
        assert container_ids(run) == before
        run.nrl("checkpoint", run.name)
        assert causes(run.finish()) == [None]


@pytest.mark.timeout(1200)
def test_without_kuberay_runs_say_so_and_without_the_operator_they_stay_and_can_go(new_run):
    program = AS_PROGRAM | {"entrypoint": ["true"]}
    addons.apply(addons.namespace("test-doomed"))
    doomed = new_run("doomed", namespace="test-doomed", suspend=True, **program).apply()
    doomed.wait_for_phase("Suspended")
    try:
        kubectl("delete", "crd/rayclusters.ray.io")
        kubectl("rollout", "restart", *OPERATOR_DEPLOYMENT)
        wait_for_operator()
        waiting = new_run("waiting", **program).apply()
        waiting.wait_for_message("install KubeRay")
        addons.helm("uninstall", "nrl", "--wait")
        assert doomed.status["phase"] == "Suspended"
        assert waiting.status["phase"] == "Pending"
        kubectl("delete", "namespace", "test-doomed", "--timeout=2m")
    finally:
        lifecycle.up()
    waiting.wait_for_phase("Succeeded")


@pytest.mark.timeout(1200)
def test_losing_the_key_costs_a_free_restart_and_no_step(new_chaos_run):
    no_retries = {"infrastructure": 0, "application": 0}
    run = new_chaos_run(
        "rekeyed", checkpoints={"everySteps": 1000}, retries=no_retries, training={"steps": 400}
    ).apply()
    run.wait_for_training()
    kubectl("delete", OPERATOR_NAMESPACE_FLAG, "secret/nrl-operator-key")
    kubectl("delete", "pods", *OPERATOR_PODS)
    run.wait_for_training(attempt=2)
    assert causes(run.finish()) == ["KeyReplaced", None]
    assert run.repeated_steps() == []
