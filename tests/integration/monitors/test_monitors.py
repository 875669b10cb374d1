"""What holds for every monitor."""

import json
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from e2e.cluster.shell import until
from nrl_api.errors import UserError
from nrl_trainer.monitors import client, group, libraries
from nrl_trainer.monitors.libraries import require_libraries
from nrl_trainer.monitors.run_identity import describe_run, without_secrets
from tests.support.common import CHECKOUT, spec
from tests.support.monitors.attempts import Attempt, job_config, passes, rewards
from tests.support.monitors.servers import tensorboard_curve

BOARD = {"tensorboard": {}}


@pytest.fixture
def silent():
    """The address of a server that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(300)
        yield server, f"http://127.0.0.1:{server.getsockname()[1]}"


def senders():
    return [process for process in psutil.Process().children() if "nrl_trainer.monitors" in process.cmdline()]


@pytest.mark.parametrize(("outcome", "seconds"), [("Stopped", 0.5), ("Failed", 1), ("Succeeded", 1)])
def test_one_that_hangs_holds_up_neither_the_steps_nor_the_exit(tmp_path, monkeypatch, silent, outcome, seconds):
    monkeypatch.setattr(group, "CLOSE_SECONDS", 0.5)
    monkeypatch.setattr(group, "LAST_CLOSE_SECONDS", 1)
    started = time.monotonic()
    (warning,) = Attempt(job_config(tmp_path, {"mlflow": {"url": silent[1]}})).train(2000).close(outcome)
    assert time.monotonic() - started < 5
    assert warning == f"spec.monitors.mlflow is missing metrics: it did not take the last ones within {seconds} s"
    until("the end of its process", lambda: not senders(), 10)


def test_the_last_attempt_waits_for_a_monitor_that_is_slow(tmp_path, monkeypatch):
    monkeypatch.setattr(group, "CLOSE_SECONDS", 0.01)  # Less than its process needs to start.
    assert Attempt(job_config(tmp_path, {"tensorboard": {}})).train(2).close() == []
    assert tensorboard_curve(tmp_path / "tensorboard/sums", "eval/test/pass@4") == passes(2)


def test_one_that_does_not_answer_is_reported(tmp_path, monkeypatch, silent):
    monkeypatch.setattr(client, "RESPONSE_SECONDS", 0.05)
    attempt = Attempt(job_config(tmp_path, {"mlflow": {"url": silent[1]}}))
    until("the warning", lambda: attempt.warnings[-1], 30)
    assert attempt.close() == ["spec.monitors.mlflow is missing metrics: no answer in 0.05 s"]


def test_the_warning_comes_and_goes_and_no_step_is_lost(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    attempt = Attempt(job_config(tmp_path, BOARD)).train(2)
    until("the warning", lambda: attempt.warnings[-1], 120)
    (tmp_path / "tensorboard").unlink()
    attempt.train(4).close()
    assert [bool(warning) for warning in attempt.warnings] == [False, True, False]
    assert tensorboard_curve(tmp_path / "tensorboard/sums", "reward") == rewards(4)


@pytest.mark.slow
def test_a_hanging_process_ends_with_a_trainer_that_is_killed(tmp_path, silent):
    program = (
        "import sys; from tests.support.monitors.attempts import *;"
        "Attempt(job_config(sys.argv[1], {'mlflow': {'url': sys.argv[2]}})); input()"
    )
    command = [sys.executable, "-c", program, tmp_path, silent[1]]
    with subprocess.Popen(command, cwd=CHECKOUT, stdin=subprocess.PIPE) as trainer, silent[0].accept()[0]:
        (sender,) = psutil.Process(trainer.pid).children()
        trainer.kill()
        until("its end", lambda: not sender.is_running() or sender.status() == "zombie", 10)


def test_a_rehearsal_and_a_run_without_monitors_only_clear_the_warning(tmp_path):
    for config in (job_config(tmp_path, BOARD, purpose="rehearsal"), job_config(tmp_path, None)):
        attempt = Attempt(config).train(2)
        attempt.close()
        assert attempt.warnings == [None]
    assert list(tmp_path.iterdir()) == []


def test_a_run_directory_that_cannot_be_written_is_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    (warning,) = Attempt(job_config(tmp_path / "file", BOARD)).train(1).close()
    assert "cannot use the run directory" in warning


def test_a_local_run_is_known_by_its_folder_and_not_by_its_path(tmp_path):
    def identity(folder, uid=None):
        return describe_run(job_config(tmp_path / folder, BOARD, uid), 0).id

    first = identity("a")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert identity("b") == first != identity("a")
    assert identity("c", "its-uid") == "its-uid"


def test_no_secret_is_in_the_config_or_in_an_error(tmp_path, monkeypatch):
    template = {"podTemplate": {"metadata": {"annotations": {"key": "hunter2"}}}}
    changes = {"cluster": {"trainer": template}, "code": {"packages": ["a @ https://me:hunter2@code.example/a.zip"]}}
    config = json.dumps(describe_run(job_config(tmp_path, BOARD, **changes), 0).spec)
    assert "code.example/a.zip" in config
    assert "hunter2" not in config
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "opensesame\n")
    assert without_secrets("Bearer opensesame at http://me:p@ss@host/a") == "Bearer *** at http://***@host/a"


def test_a_missing_library_is_named(monkeypatch):
    run_spec = spec(monitors={"tensorboard": {}, "mlflow": {}})
    require_libraries(run_spec)
    monkeypatch.setattr(libraries, "find_spec", lambda name: name == "tensorboard")
    with pytest.raises(UserError, match=r"^spec\.monitors\.mlflow: mlflow-skinny is not installed here[^;]*;[^;]*$"):
        require_libraries(run_spec)
