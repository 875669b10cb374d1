"""Against MLflow's real server."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nrl_trainer.monitors.mlflow_monitor import allowed_name
from tests.support.monitors.attempts import Attempt, job_config, passes, rewards
from tests.support.monitors.servers import mlflow_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


def test_attempts_go_on_with_one_run_and_a_new_run_of_that_name_is_another(server, tmp_path):
    def attempt(after, uid="first", **changes):
        return Attempt(job_config(tmp_path, {"mlflow": {"url": server.url}}, uid, **changes), after)

    assert attempt(0).train(3).train(4, shift=100).close("Failed") == []
    assert [run["info"]["status"] for run in server.runs("sums")] == ["FAILED"]
    # Step 3 comes out the same, and step 4 does not.
    assert attempt(2, training={"steps": 7}).train(5).close("Stopped") == []
    # The steps up to 400 were taken while the server was away.
    assert attempt(400, training={"steps": 401}).train(401).close() == []

    (run,) = server.runs("sums")
    assert run["info"]["run_name"] == "demo"
    assert run["info"]["status"] == "FINISHED"
    assert server.curve(run, "reward") == [*rewards(3), (4, 101), *rewards(401)[3:]]
    assert server.curve(run, "eval/test/pass_at_4") == [*passes(2), (4, 100.5), *passes(401)[2:]]
    assert len(server.curve(run, "stepSeconds")) == len(server.curve(run, "reward/format")) == 401
    assert {"key": "model.name", "value": "org/model"} in run["data"]["params"]
    tags = {tag["key"]: tag["value"] for tag in run["data"]["tags"]}
    assert tags == {"nrl_id": "first", "mlflow.runName": "demo", "now.training.steps": "401"}
    assert "hunter2" not in json.dumps(run)

    other = attempt(0, "second")
    other.monitors.log(1, {"reward/a b?/../é\ud800": float("nan"), "reward": float("inf")})
    assert other.close() == []
    assert len(server.runs("sums")) == 2


def test_without_a_server_it_says_so_and_writes_nowhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (warning,) = Attempt(job_config(tmp_path, {"mlflow": {}}, "uid")).close()
    assert "set its url, or MLFLOW_TRACKING_URI in spec.env" in warning
    assert list(tmp_path.iterdir()) == []


@given(st.text(st.sampled_from("a./@ :é²\n") | st.characters(), max_size=300))
@example("a" * 249 + "/b")
@example("a" * 248 + "/.b")
def test_mlflow_takes_every_name(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow.utils.validation import _validate_metric

        _validate_metric(allowed_name(name), 1.0, 1, 1)
    assert allowed_name(f"a{name}").startswith("a")
