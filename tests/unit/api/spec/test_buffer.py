import pytest

from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun
from nrl_api.schema.validation import validate
from tests.support.bad_specs.buffers import BAD_SPECS, PASSWORD
from tests.support.common import manifest, spec

MOUNTS = [
    {"mountPath": "/data", "persistentVolumeClaim": {"claimName": "data"}},
    {"mountPath": "/scratch", "emptyDir": {}},
]


@pytest.mark.parametrize("changes", [case[0] for case in BAD_SPECS if PASSWORD in str(case)])
def test_a_refusal_does_not_repeat_the_password(changes):
    with pytest.raises(UserError) as caught:
        validate(RLRun, manifest(**changes))
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("url", ["postgres://nrl@127.0.0.1:5432/runs?sslmode=require", "postgresql:///runs?passfile=a"])
def test_a_url_without_a_password_is_taken(url):
    secret = {"name": "PGPASSWORD", "valueFrom": {"secretKeyRef": {"name": "database", "key": "password"}}}
    assert spec(buffer={"kind": "sql", "url": url}, env=[secret, {"name": "OTHER", "value": "1"}]).buffer.url == url


@pytest.mark.parametrize("path", ["/workspace/a", "s3://bucket/a", "/data/a"])
def test_a_path_that_outlives_the_pod_is_taken(path):
    assert spec(buffer={"kind": "files", "path": path}, mounts=MOUNTS).cluster_errors() == []


@pytest.mark.parametrize("path", ["a", "/workspace2", "/workspace/../a", "/scratch/a"])
def test_one_that_does_not_is_refused(path):
    (error,) = spec(buffer={"kind": "files", "path": path}, mounts=MOUNTS).cluster_errors()
    assert error.startswith(f"spec.buffer.path: {path} would be lost")
