"""Mistakes in a run's set-up, found before it has a cluster."""

import pytest

from e2e.cluster.shell import until
from e2e.runs import PROJECT


@pytest.mark.slow
def test_four_mistakes_are_reported_at_once_and_no_worker_is_made(new_run):
    run = new_run(
        "four-mistakes",
        model={"name": f"./{PROJECT}/modle"},
        data={"train": {"columns": {"prompt": "questoin"}}},
        rewards=[{"name": f"{PROJECT}.graders:vowles"}],
        checkpoints={"best": {"metric": "rewrad"}},
    ).apply()
    kinds_and_roles = set()

    def ended():
        for item in run.objects("pods,rayclusters"):
            kinds_and_roles.add((item["kind"], item["metadata"]["labels"].get("nrl.dev/role")))
        status = run.status
        return status if status.get("phase") == "Failed" else None

    status = until("the run to fail", ended, 300, every=0.3)
    fixes = [f"did you mean {name}?" for name in (f"{PROJECT}/model", "question", "vowels", "reward")]
    assert sorted(line.rpartition("; ")[2] for line in status["problems"]) == sorted(fixes)
    assert status["message"].startswith("4 problems")
    assert [attempt["cause"] for attempt in status["attempts"]] == ["BadInput"]

    run.wait_until_pods_are_gone()
    assert kinds_and_roles == {("Pod", "preflight")}
    # Events would also show what came and went between two polls.
    events = run.kubectl("get", "events", "--output=custom-columns=:.involvedObject.kind,:.involvedObject.name")
    objects = {tuple(line.split()) for line in events.splitlines() if run.name in line}
    assert [name for kind, name in objects if kind in ("Pod", "RayCluster") and "preflight" not in name] == []

    shown = " ".join(run.nrl("status", run.name).split())
    assert [fix for fix in fixes if fix not in shown] == []


@pytest.mark.slow
def test_a_pod_that_is_too_small_is_refused_and_one_without_memory_requests_the_estimate(new_run):
    small = new_run("small-pod", cluster={"trainer": {"memory": "64Mi"}}).apply()
    message = small.wait_for_phase("Failed")["message"]
    assert message.startswith("spec.cluster.trainer.memory: each trainer pod needs at least")
    assert small.objects("rayclusters") == []

    run = new_run("estimated").apply()
    estimate = run.wait_for_phase("Starting")["memoryEstimate"]["trainer"]
    assert message.endswith(f"set cluster.trainer.memory={estimate}")
    (cluster,) = run.objects("rayclusters")
    (ray,) = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert ray["resources"]["requests"]["memory"] == estimate
