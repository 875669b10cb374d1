"""W&B's real client, against a stand-in for its server."""

import json
import socket
from pathlib import Path

import psutil
import pytest

from e2e.cluster.shell import until
from nrl_api.storage.records import AttemptStart
from nrl_api.storage.run_directory import RunDirectory
from tests.support.monitors.attempts import Attempt, evaluation, job_config, passes, rewards, row
from tests.support.monitors.servers import WANDB_KEY, wandb_server

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    with wandb_server() as server:
        yield server


def test_the_run_has_the_name_and_the_tags_that_it_is_given(server, tmp_path):
    settings = {"wandb": {"url": server.url, "name": "DAPO 32B", "tags": ["dapo", "ported"]}}
    assert Attempt(job_config(tmp_path, settings)).train(1).close() == []
    (run,) = server.runs.values()
    assert run["displayName"] == "DAPO 32B"
    assert run["tags"] == ["dapo", "ported"]


def test_attempts_go_on_with_one_run_and_tell_nothing_else(server, tmp_path):
    settings = {"wandb": {"url": server.url, "entity": "team"}}
    assert Attempt(job_config(tmp_path, settings)).train(3).close("Failed") == []
    (run,) = server.runs.values()
    assert run["exitcode"] == 1
    assert Attempt(job_config(tmp_path, settings, training={"steps": 6}), after=2).train(6).close() == []

    assert list(server.runs.values()) == [run]
    assert run["displayName"] == "demo"
    assert run["project"] == "sums"
    assert run["entity"] == "team"
    assert run["exitcode"] == 0
    assert server.curve(run, "reward") == rewards(6)
    assert server.curve(run, "eval/test/pass@4") == passes(6)
    assert json.loads(run["config"])["training"]["value"]["steps"] == 6
    uploads = {path.removeprefix("/upload/") for path, _ in server.requests if not path.endswith(("ql", "_stream"))}
    assert uploads <= {"config.yaml", "wandb-summary.json"}
    sent = b"".join(body for _, body in server.requests).decode()
    for private in ("hunter2", WANDB_KEY, str(Path.cwd()), f'"{socket.gethostname()}"', "output.log", "wandb-events"):
        assert private not in sent


def test_steps_that_are_taken_again_get_rows_with_their_attempt(server, tmp_path):
    settings = {"wandb": {"url": server.url}}
    assert Attempt(job_config(tmp_path, settings)).train(2).train(5, shift=100).close("Failed") == []
    # The second attempt went back to step 2, and never reached W&B.
    third = job_config(tmp_path, settings, attempt=3)
    history = [AttemptStart(attempt=1, step=0), AttemptStart(attempt=2, step=2), AttemptStart(attempt=3, step=4)]
    RunDirectory(tmp_path).write_record(third.record({}, {}).model_copy(update={"history": history}))
    assert Attempt(third, after=4).train(5).close() == []

    (run,) = server.runs.values()
    assert list(dict(server.curve(run, "reward")).items()) == rewards(5)
    assert list(dict(server.curve(run, "eval/test/pass@4")).items()) == passes(5)
    assert [step for step, attempt in server.curve(run, "attempt") if attempt == 3] == [3, 4, 4, 5]
    assert json.loads(run["summary"])["reward"] == 5 / 4


def test_a_late_evaluation_makes_the_next_attempt_repeat_no_step(server, tmp_path):
    settings = {"wandb": {"url": server.url}}
    first = Attempt(job_config(tmp_path, settings)).train(1)
    for step in (2, 3):
        first.monitors.log(step, row(step))
    first.monitors.log(2, evaluation(2))
    assert first.close("Stopped") == []
    assert Attempt(job_config(tmp_path, settings, attempt=2), after=3).train(5).close() == []
    (run,) = server.runs.values()
    assert server.curve(run, "reward") == rewards(5)
    assert server.curve(run, "eval/test/pass@4") == passes(5)


def test_steps_that_it_missed_while_down_arrive_later(server, tmp_path):
    attempt = Attempt(job_config(tmp_path, {"wandb": {"url": server.url}})).train(2)
    until("the first steps", lambda: any(run["history"] for run in server.runs.values()), 300)
    (core,) = (process for process in psutil.Process().children(recursive=True) if process.name() == "wandb-core")
    assert "--no-observability" in core.cmdline()
    server.down = True
    until("the warning", lambda: attempt.train(4).warnings[-1], 300)
    assert f"spec.monitors.wandb is missing metrics: {server.url} answers 503" in attempt.warnings[-1]
    until("its end", lambda: not core.is_running() or core.status() == "zombie", 30)

    server.down = False
    until("the end of the warning", lambda: not attempt.train(5).warnings[-1], 300)
    assert len(attempt.close()) == 1
    (run,) = server.runs.values()
    assert server.curve(run, "reward") == rewards(5)
    assert server.curve(run, "eval/test/pass@4") == passes(5)


def test_a_missing_key_is_named(server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    (warning,) = Attempt(job_config(tmp_path, {"wandb": {"url": server.url}})).train(1).close()
    assert "put WANDB_API_KEY in spec.env" in warning


def test_offline_there_is_one_folder_to_sync(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for after in (0, 2):
        assert Attempt(job_config(tmp_path, {"wandb": {"url": server.url}}), after).train(3).close() == []
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert file.read_bytes().count(b"0.25") >= 2  # The reward of step 1, and the evaluation of step 2.
    assert server.requests == []
