import pytest

from nrl_operator.manifests import objects, services
from nrl_operator.manifests.inputs import Owner, Peers, Site
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec

OWNER = Owner("ns", "run", "uid-12345678")
RUN = spec(services=[SANDBOX, SANDBOX | {"name": "search", "allowEgress": True}])


def labels_by_pod(owner):
    """The labels of the head and of each service's pod."""
    head = objects.ray_cluster(owner, RUN, Site(), 1, "token")["spec"]["headGroupSpec"]["template"]
    pods = {service.name: services.template(owner, RUN, Site(), service) for service in RUN.services}
    return {name: pod["metadata"]["labels"] for name, pod in (pods | {"head": head}).items()}


def without_egress(documents, owner):
    (policy,) = (
        document["spec"] for document in documents if "Egress" in document.get("spec", {}).get("policyTypes", ())
    )
    assert "egress" not in policy
    selector = policy["podSelector"]["matchLabels"]
    return [name for name, labels in labels_by_pod(owner).items() if selector.items() <= labels.items()]


@pytest.mark.parametrize(
    "documents",
    [
        objects.cluster_prerequisites(OWNER, RUN, Site(), "token"),
        objects.released_cluster_policies(OWNER, Site(), "cluster-1"),
    ],
    ids=["of the run", "of a released cluster"],
)
def test_a_service_has_no_egress_unless_it_is_allowed(documents):
    assert without_egress(documents, OWNER) == ["sandbox"]
    assert without_egress(documents, Owner("ns", "other", "uid-other")) == []
    assert len({document["metadata"]["name"] for document in documents}) == len(documents)


def test_the_chart_can_turn_off_every_policy():
    site = Site(networkPolicy=False)
    assert [document["kind"] for document in objects.cluster_prerequisites(OWNER, RUN, site, "token")] == ["Secret"]
    assert objects.released_cluster_policies(OWNER, site, "cluster-1") == []


def test_the_ray_cluster_is_the_controller_of_a_services_pod():
    name = next(iter(services.pod_names(OWNER, RUN)))
    (reference,) = services.pod(OWNER, RUN, Site(), name, "cluster-1")["metadata"]["ownerReferences"]
    assert reference["kind"] == "RayCluster"
    assert reference["controller"] is True


def test_an_operator_in_another_namespace_gets_a_policy_of_its_own():
    moved = Site(peers=Peers(operator={"namespaceSelector": {"matchLabels": {"name": "elsewhere"}}}))
    before, after = (objects.cluster_prerequisites(OWNER, spec(), site, "token")[1] for site in (Site(), moved))
    assert before["metadata"]["name"] != after["metadata"]["name"]
