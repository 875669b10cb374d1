import json

import pytest

from nrl_api import generate
from nrl_api.schema import openapi
from tests.support.common import CHECKOUT

FILES = generate.files()
ROOT = generate.crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
FIELDS = {path: node for path, node, _ in openapi.fields(ROOT)}


@pytest.mark.parametrize("path", FILES, ids=str)
def test_is_up_to_date(path):
    assert (CHECKOUT / path).read_text() == FILES[path], "run `make generate`"


def test_every_field_is_described():
    own = [path for path in FIELDS if path.startswith(("spec", "status"))]
    assert [path for path in own if not FIELDS[path].get("description")] == []


def test_every_list_is_bounded():
    assert [path for path, node in FIELDS.items() if node.get("type") == "array" and "maxItems" not in node] == []


def test_each_object_fits_the_annotation_that_kubectl_apply_writes():
    assert max(len(json.dumps(document, separators=(",", ":"))) for document in generate.run_manifests()) < 2**18


def test_a_status_write_evaluates_few_rules_about_the_whole_spec():
    assert len(ROOT["x-kubernetes-validations"]) + len(FIELDS["spec"]["x-kubernetes-validations"]) <= 20


def test_what_a_preset_or_the_site_supplies_has_no_default_in_the_crd():
    assert FIELDS["spec.algorithm"]["default"] == {"name": "grpo"}
    assert "default" not in FIELDS["spec.algorithm.groupSize"] | FIELDS["spec.image"]
