"""Rewards and a judge on pods of their own."""

import time

import pytest

from e2e.chaos_runs import causes
from e2e.cluster.shell import WORKSPACE
from e2e.runs import PROJECT
from tests.support.judging import PROBES, tiny_judge

SMALL = {"cpu": "100m"}


@pytest.mark.slow
def test_reward_pods_come_and_go_and_a_judge_is_evicted_for_free(new_chaos_run, tmp_path):
    tiny_judge(WORKSPACE / PROJECT / "judge")
    (tmp_path / "probes.py").write_text(PROBES)  # Only the launch brings it to the pods.
    run = new_chaos_run(
        "judged",
        rewards=[{"name": "judge", "prompt": "{prompt} {reply}"}, {"name": "probes:lucky", "label": "lucky"}],
        auxiliaryModels=[{"name": "teacher", "model": f"{PROJECT}/judge", "engine": "transformers", "maxNewTokens": 1}],
        cluster={"rewards": SMALL | {"replicas": 2}, "auxiliary": SMALL},
        env=[{"name": "SECONDS_A_REPLY", "value": "0.1"}],
        checkpoints={"everySteps": 1000},
        training={"steps": 100_000},
        retries={"infrastructure": 0, "application": 0},
    )
    run.nrl("launch", "-f", run.file)
    run.wait_for_training()
    assert "Scoring a reply" in run.nrl("logs", run.name, "--role=rewards")
    assert "Scoring a reply" not in run.nrl("logs", run.name, "--role=head")
    assert run.nrl("exec", run.name, "--role=auxiliary", "--", "uname", "-n").strip() == run.pod("auxiliary")

    # Only new pods can take the next steps, and neither old one waits out its grace period.
    old_pods = list(run.pods("rewards"))
    started = time.monotonic()
    for pod in old_pods:
        run.evict(pod)
    run.kubectl("wait", "pod", *old_pods, "--for=delete", "--timeout=60s")
    assert time.monotonic() - started < 40
    run.wait_for_more_steps()
    run.destroy(run.pod("rewards"))
    run.wait_for_more_steps(4)
    assert causes(run.status) == [None]

    run.evict(run.pod("auxiliary"))
    run.wait_for_training(attempt=2)
    run.nrl("stop", run.name)
    assert causes(run.status) == ["Preempted", None]
    assert run.repeated_steps() == []
    rows = run.directory.metrics()
    assert {row["rewardErrors"] for row in rows} == {0}
    assert len({row["reward/judge"] for row in rows}) > 1
    assert all(row["reward"] == pytest.approx(row["reward/judge"] + row["reward/lucky"]) for row in rows)
