import pytest

from nrl_api.base import FieldError
from nrl_api.buffer import BUFFER_REFUSALS
from nrl_api.conditions import refuse
from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun
from nrl_api.validation import validate
from tests.bad_specs_buffers import BAD_BUFFER_COMBINATIONS, BAD_BUFFERS, PASSWORD
from tests.support import manifest, spec


@pytest.mark.parametrize(("changes", "field", "words"), BAD_BUFFERS)
def test_a_bad_buffer_is_refused_without_its_password(changes, field, words):
    with pytest.raises(UserError, match=f"^{field}: .*{words}") as caught:
        validate(RLRun, manifest(**changes))
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize(("changes", "field", "words"), BAD_BUFFER_COMBINATIONS)
def test_a_buffer_must_suit_the_rest_of_the_spec(changes, field, words):
    with pytest.raises(FieldError, match=words) as caught:
        refuse(BUFFER_REFUSALS, manifest(**changes)["spec"])
    assert f"spec.{caught.value.field}" == field


@pytest.mark.parametrize("url", ["postgres://nrl@127.0.0.1:5432/runs?sslmode=require", "postgresql:///runs?passfile=a"])
def test_a_url_without_a_password_is_taken(url):
    secret = {"name": "PGPASSWORD", "valueFrom": {"secretKeyRef": {"name": "database", "key": "password"}}}
    wanted = spec(buffer={"kind": "sql", "url": url}, env=[secret, {"name": "OTHER", "value": "1"}])
    refuse(BUFFER_REFUSALS, wanted.document())
    assert wanted.buffer.url == url


@pytest.mark.parametrize(
    ("path", "lasts"),
    [("/workspace/a", True), ("s3://bucket/a", True), ("a", False), ("/workspace2", False), ("/workspace/../a", False)],
)
def test_a_path_must_outlive_the_pod(path, lasts):
    assert (spec(buffer={"kind": "files", "path": path}).buffer.cluster_obstacles(["/workspace"]) == []) == lasts
