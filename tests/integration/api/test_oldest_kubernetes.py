"""The CRDs on the oldest API server that nrl supports, which has fewer CEL functions and estimates costs otherwise."""

import json

import pytest
import yaml

from nrl_api.rlprofile import ProfileSpec
from nrl_operator.manifests.inputs import Site
from tests.support.api_server import VERSION, oldest_api_server
from tests.support.bad_specs import BAD_SPECS
from tests.support.bad_specs.sites import BAD_PROFILES, profile
from tests.support.common import PROFILES, manifest
from tests.support.operator.site_pods import all_pods

RUNS = "/apis/nrl.dev/v1alpha1/namespaces/ns/rlruns"
SITES = "/apis/nrl.dev/v1alpha1/rlprofiles"
DRY_RUN = "?dryRun=All&fieldValidation=Strict"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with oldest_api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        server.request("/api/v1/namespaces", {"metadata": {"name": "ns", "labels": labels}})
        server.install_crds()
        yield server


def test_it_accepts_the_crds_and_a_run(server):
    assert json.loads(server.request("/version"))["minor"] == VERSION.split(".")[1]
    assert json.loads(server.request(RUNS + DRY_RUN, manifest()))["spec"]["mode"] == "train"


def test_a_refusal_names_each_field_with_its_reason(server):
    run = manifest(entrypoint=["python"], evaluation={"everySteps": 3})
    message = json.loads(server.refusal(RUNS, run))["message"]
    for field in ("model", "data", "rewards", "evaluation.everySteps"):
        assert f"spec.{field}: only our trainer reads this, and entrypoint takes its place; remove it" in message


@pytest.mark.slow
def test_its_rules_refuse_what_validate_refuses(server):
    assert [field for changes, field, *_ in BAD_SPECS if field not in server.refusal(RUNS, manifest(**changes))] == []
    assert [field for spec, field, _ in BAD_PROFILES if field not in server.refusal(SITES, profile(**spec))] == []


@pytest.mark.parametrize("file", PROFILES.values(), ids=PROFILES)
def test_it_accepts_each_example_profile_and_its_pods_as_restricted(server, file):
    stored = json.loads(server.request(SITES + DRY_RUN, yaml.safe_load(file.read_text())))
    site = (
        Site(ipv6=True)
        .with_profile(ProfileSpec.model_validate(stored["spec"]).in_namespace("ns"))
        .for_kubernetes(VERSION)
    )
    keys = {"mountPath": "/keys", "secret": {"secretName": "keys"}}
    without_dra = {"computeDomain": False}  # Its claims need a later version.
    for role, pod in all_pods(site, storage=None, mounts=[keys], cluster=without_dra).items():
        metadata = {field: pod["metadata"][field] for field in ("labels", "annotations")} | {"name": role}
        assert server.refusal("/api/v1/namespaces/ns/pods", {"metadata": metadata, "spec": pod["spec"]}) == ""
