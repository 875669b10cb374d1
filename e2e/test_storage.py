"""A disk that fills up, and an object store in place of a disk."""

import os
from contextlib import suppress
from unittest import mock

import pytest

from e2e.chaos_runs import causes
from e2e.cluster.faults import small_disk
from e2e.cluster.object_store import s3_server
from e2e.cluster.shell import WORKSPACE, kubectl
from e2e.runs import PROJECT
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import outcome

pytestmark = pytest.mark.slow


def test_a_full_disk_fails_the_save_and_nothing_else(new_chaos_run):
    run = new_chaos_run("full", checkpoints={"keep": 1}, suspend=True).apply()
    uid = run.kubectl("get", "rlrun", run.name, "--output=jsonpath={.metadata.uid}")
    folder = WORKSPACE / "runs" / f"{run.name}-{uid[:8]}"
    folder.parent.mkdir(exist_ok=True)
    folder.parent.chmod(0o777)
    with small_disk(folder, "16m"):
        run.nrl("resume", run.name)
        run.wait("a checkpoint", lambda status: status.get("checkpoints"))
        with suppress(OSError):
            (folder / "ballast").write_bytes(bytes(2**24))
        assert "No space left on device" in run.wait_for_condition("SaveFailed")
        (kept,) = run.directory.checkpoints.complete()
        assert "No space left on device" in run.nrl("checkpoint", run.name, code=1)

        run.orders.hurry()
        run.wait_for_message("Cannot save the last step, and will keep trying")
        assert kept.damaged_files(kept.manifest.files) == []
        (folder / "ballast").unlink()
        assert causes(run.finish()) == [None]
        assert run.wait_for_condition("SaveFailed", "False") == ""
        assert [path.name for path in run.directory.checkpoints.path.iterdir()] == ["step-150"]


@pytest.fixture
def s3():
    with s3_server(in_cluster=True) as server, mock.patch.dict(os.environ, server.environment):
        kubectl("delete", "secret", "test-s3", "test-wrong-keys", "test-away", "--ignore-not-found")
        wrong = {"AWS_SECRET_ACCESS_KEY": "wrong"}
        unreachable = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
        for name, changes in {"test-s3": {}, "test-wrong-keys": wrong, "test-away": unreachable}.items():
            keys = (f"--from-literal={key}={value}" for key, value in (server.pod_environment | changes).items())
            kubectl("create", "secret", "generic", name, *keys)
        yield server


def test_a_run_in_an_object_store_survives_and_another_goes_on_from_it(new_chaos_run, s3):
    """The pods share no run directory. Only the project is mounted."""
    project = {"persistentVolumeClaim": {"claimName": "nrl-workspace"}, "subPath": PROJECT}

    def in_s3(name, secret="test-s3", **changes):
        return new_chaos_run(
            name,
            storage={"claimName": None, "uri": f"s3://{s3.bucket}/team/", "secretName": secret},
            mounts=[project | {"mountPath": f"/workspace/{PROJECT}"}],
            cluster={"trainer": {"replicas": 2}, "rollout": {"cpu": "100m"}},
            rollout={"weightSync": {"method": "checkpoint"}},
            training={"steps": 40},
            checkpoints={"keep": 3},
            **changes,
        ).apply()

    run = in_s3("s3")
    run.wait_for_training(steps=7)
    assert "Step 1/40" in run.nrl("logs", run.name)
    run.orders.give("kill_rank")
    run.wait_for_training(attempt=2)
    run.evict(run.pod("head"))
    status = run.finish()
    assert causes(status) == ["Crashed", "Preempted", None]
    assert [checkpoint["path"] for checkpoint in status["checkpoints"][:3]] == [
        f"{status['runDirectory']}/checkpoints/step-{step}" for step in (40, 35, 30)
    ]
    assert [checkpoint.get("best") for checkpoint in status["checkpoints"][3:]] in ([], [True])
    directory = RunDirectory(status["runDirectory"])
    log = run.nrl("logs", run.name)
    assert log == run.full_log()
    assert "Finished 40 steps" in log

    continuation = in_s3("heir", resumeFrom={"path": status["checkpoints"][2]["path"]})
    assert outcome(RunDirectory(continuation.finish()["runDirectory"])) == outcome(directory)

    status = in_s3("keys", "test-wrong-keys").wait_for_phase("Failed")
    assert causes(status) == ["BadInput"]
    assert "cannot use the run directory s3://" in status["message"]
    assert causes(in_s3("away", "test-away", retries={"infrastructure": 0}).wait_for_phase("Failed")) == ["Storage"]
