import json

import pytest

from nrl_api.status import Reader
from nrl_operator.manifests import objects
from tests.support.common import spec
from tests.support.operator.site_pods import BUCKET, OWNER, all_pods, containers, site_with, variables

NODE_AFFINITY = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": []}}
TEMPLATE = {
    "metadata": {"annotations": {"gke-gcsfuse/volumes": "true"}, "labels": {"team": "a", "nrl.dev/run": "run"}},
    "spec": {
        "securityContext": {"runAsUser": 7, "runAsGroup": None, "supplementalGroups": [8]},
        "nodeSelector": {"pool": "ml"},
        "tolerations": [{"key": "ml", "operator": "Exists"}],
        "affinity": {"nodeAffinity": NODE_AFFINITY, "podAffinity": {}},
        "initContainers": [{"name": "fetch", "image": "a"}],
        "containers": [
            {"name": "ray", "volumeMounts": [{"name": "data", "mountPath": "/data"}]},
            {
                "name": "reporter",
                "env": [{"name": "AWS_REGION", "value": "a"}],
                "envFrom": [{"configMapRef": {"name": "settings"}}],
                "volumeMounts": [{"name": "identity", "mountPath": "/id"}, {"name": "nrl-ray", "mountPath": "/ray"}],
            },
        ],
        "volumes": [{"name": name, "emptyDir": {}} for name in ("data", "identity")],
    },
}


@pytest.mark.parametrize(
    ("site", "changes"),
    [
        (site_with(podTemplate=TEMPLATE), {}),
        (site_with({"podTemplate": TEMPLATE}), {}),
        (site_with(), {"cluster": {"head": {"podTemplate": TEMPLATE}}}),
    ],
    ids=["chart", "profile", "run"],
)
def test_it_is_admitted_and_placed_as_the_head_is(site, changes):
    pods = all_pods(site, storage=BUCKET | {"secretName": "keys"}, **changes)
    reader = pods["reader"]
    head = pods["head"]
    assert reader["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    assert reader["metadata"]["labels"]["team"] == "a"
    assert "nrl.dev/run" not in reader["metadata"]["labels"]
    assert reader["spec"]["securityContext"] == head["spec"]["securityContext"]
    assert reader["spec"]["securityContext"]["runAsUser"] == 7
    assert all(reader["spec"][field] == TEMPLATE["spec"][field] for field in ("nodeSelector", "tolerations"))
    assert reader["spec"]["affinity"] == {"nodeAffinity": NODE_AFFINITY}
    (container,) = containers(reader).values()
    assert variables(container)["AWS_REGION"] == "a"
    assert container["envFrom"] == [{"configMapRef": {"name": "settings"}}, {"secretRef": {"name": "keys"}}]
    assert [mount["name"] for mount in container["volumeMounts"]] == ["nrl-storage", "identity"]
    assert [volume["name"] for volume in reader["spec"]["volumes"]] == ["nrl-storage", "identity"]


def test_a_secret_in_the_charts_template_stays_out_of_the_status():
    env = [
        {"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter2"},
        {"name": "HTTPS_PROXY", "value": "http://a:hunter2@b"},
    ]
    site = site_with(podTemplate={"spec": {"containers": [{"name": name, "env": env} for name in ("ray", "reporter")]}})
    assert "hunter2" not in json.dumps(site.reader.document())


@pytest.mark.parametrize(("stored", "user"), [({}, 1000), ({"pod": {"securityContext": {"runAsUser": 5}}}, 5)])
def test_the_status_of_an_earlier_release_still_gives_a_restricted_pod(stored, user):
    reader = Reader.model_validate({"image": "operator", "serviceAccountName": "runs"} | stored)
    pod = objects.reader_pod(OWNER, spec().document(), reader, writing=True)["spec"]
    assert pod["serviceAccountName"] == "runs"
    assert pod["securityContext"] == {
        "runAsNonRoot": True,
        "runAsUser": user,
        "runAsGroup": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
