"""Who a run's pods run as."""

import pytest

from tests.support.operator.site_pods import all_pods, containers, site_with, variables

WRITERS = ["head", "trainer", "rewards", "preflight", "uploader"]


def contexts(site=None, **changes):
    return {role: pod["spec"]["securityContext"] for role, pod in all_pods(site, **changes).items()}


@pytest.mark.parametrize(("profile", "ids"), [({}, (1000, 1000)), ({"user": {"uid": 5, "gid": 6}}, (5, 6))])
def test_no_pod_changes_the_owners_of_a_claim_by_default(profile, ids):
    for context in contexts(site_with(profile)).values():
        assert "fsGroup" not in context
        assert (context["runAsUser"], context["runAsGroup"]) == ids
        assert context["supplementalGroups"] == [ids[1]]


@pytest.mark.parametrize(
    ("profile", "changes"), [({"fsGroup": 7}, {}), ({}, {"fsGroup": 7}), ({"fsGroup": 8}, {"fsGroup": 7})]
)
def test_the_pods_that_write_get_the_fs_group_that_is_asked_for(profile, changes):
    by_role = contexts(site_with(profile), **changes)
    assert {role: context["fsGroup"] for role, context in by_role.items() if "fsGroup" in context} == dict.fromkeys(
        WRITERS, 7
    )
    assert by_role["head"]["fsGroupChangePolicy"] == "OnRootMismatch"
    assert by_role["reader"]["supplementalGroups"] == [1000, 7]


def test_with_an_assigned_user_no_pod_names_an_id():
    pods = all_pods(site_with({"assignedUser": True}))
    for pod in pods.values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"] is True
        for holder in (pod["spec"], *containers(pod).values()):
            assert not holder["securityContext"].keys() & {"runAsUser", "runAsGroup", "fsGroup", "supplementalGroups"}
    assert variables(containers(pods["trainer"])["ray"])["HOME"] == "/tmp"


@pytest.mark.parametrize(("uri", "labelled"), [("az://container/a", [*WRITERS, "reader"]), ("gs://bucket/a", [])])
def test_pods_that_reach_azure_storage_ask_for_its_workload_identity(uri, labelled):
    pods = all_pods(storage={"claimName": None, "uri": uri})
    asking = [role for role, pod in pods.items() if pod["metadata"]["labels"].get("azure.workload.identity/use")]
    assert sorted(asking) == sorted(labelled)
