from nrl_api.redaction.secret_names import without_secrets
from tests.support.common import spec


def test_a_recorded_spec_has_no_plain_secret():
    reference = {"name": "B", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "b"}}}
    arguments = {"api_key": "hunter2", "client": {"token": "hunter2"}, "max_token": 5, "style": "terse"}
    run_spec = spec(env=[{"name": "A", "value": "hunter2"}, reference], rewards=[{"name": "a:b", "args": arguments}])
    recorded = without_secrets(run_spec.document())
    assert "hunter2" not in str(recorded)
    assert recorded["env"][1] == reference
    assert list(recorded["rewards"][0]["args"].values())[2:] == [5, "terse"]
