import pytest

from nrl_api.status import MemoryEstimate
from nrl_operator.manifests import memory
from tests.support.common import spec
from tests.support.operator.site_pods import BUCKET, containers, ray_groups, site_with

ESTIMATE = MemoryEstimate(head="2Gi", trainer="68Gi")
BOTH = {"head": "2Gi", "trainer": "68Gi"}
LIMITED = {"spec": {"containers": [{"name": "ray", "resources": {"limits": {"ephemeral-storage": "50Gi"}}}]}}


@pytest.mark.parametrize(
    ("profile", "changes", "expected"),
    [
        ({}, {}, BOTH),
        ({"modelCache": {"claimName": "models"}}, {}, {"head": "2Gi"}),
        ({}, {"cluster": {"trainer": {"podTemplate": LIMITED}}}, {"head": "2Gi"}),
        ({"modelCache": {"claimName": "models", "readOnly": True}}, {}, BOTH),
        ({"requestDisk": False}, {}, {}),
        ({}, {"queue": "team"}, {}),
        ({"requestDisk": True}, {"queue": "team"}, BOTH),
        ({"scheduler": "volcano"}, {"queue": "team"}, BOTH),
    ],
)
def test_pods_request_the_disk_for_their_downloads(profile, changes, expected):
    groups = ray_groups(site_with(profile), spec(storage=BUCKET, **changes), disk_estimate=ESTIMATE)
    requests = {role: containers(group["template"])["ray"]["resources"]["requests"] for role, group in groups.items()}
    assert {
        role: asked["ephemeral-storage"] for role, asked in requests.items() if "ephemeral-storage" in asked
    } == expected


def test_pods_are_not_handed_to_a_run_that_downloads_another_model():
    def sizing(model):
        return memory.sizing_hash(spec(storage=BUCKET, model={"name": model}, cluster={"trainer": {"memory": "9Gi"}}))

    assert sizing("org/small") != sizing("org/large")
