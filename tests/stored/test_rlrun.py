"""An RLRun that nrl 0.1.0 left in mid-run opens, and an upgraded operator lets its attempt go on.

`v1/rlrun.json` was made by commit 3d82e8c. That release's `decide` ran against the simulated cluster of its tests
(`tests/operator/world.py`) under a default RLProfile: a trainer pod was lost after step 6, and the second attempt has
reached step 10. The spec has the defaults of that release's CRD, as the API server would fill them in, and the
RayCluster is from that release's builder. The pods are the simulated ones, cut down to the fields that the operator
reads. `summary` is what the head's reporter answered last. Never regenerate the file with newer code.
"""

import asyncio
import json
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest

from nrl_api.protocol.events import AttemptSummary
from nrl_api.spec.training_spec import spec_model_for
from nrl_api.status import Status
from nrl_operator.controller import head_client, observer
from nrl_operator.controller.cache import Cache
from nrl_operator.controller.long_polls import LongPolls
from nrl_operator.controller.reconciler import Reconciler
from nrl_operator.controller.tokens import Tokens
from nrl_operator.kube.client import CLUSTERS, NAMESPACES, RUNS, KubeClient
from nrl_operator.kube.work_queue import ConcurrencyLimit
from nrl_operator.manifests.inputs import Site
from nrl_operator.policy.decision import QUIET_POLL
from nrl_operator.policy.observed import JobPhase, RayJob

STORED = json.loads((Path(__file__).parent / "v1/rlrun.json").read_text())
RUN = STORED["rlrun"]


def lost_fields(old, new, path=""):
    """Returns the paths of the values in `old` that `new` lacks or has changed."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [lost for key in old for lost in lost_fields(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) <= len(new):
        return [lost for index, item in enumerate(old) for lost in lost_fields(item, new[index], f"{path}[{index}]")]
    return [] if old == new else [path]


def by_condition_type(status):
    return status | {"conditions": {condition["type"]: condition for condition in status["conditions"]}}


@pytest.fixture
def kube():
    """A stand-in for the API server, which holds the stored objects."""
    objects = {RUNS: RUN, CLUSTERS: STORED["raycluster"], NAMESPACES: {"metadata": {"uid": "kube-system-uid"}}}
    kube = mock.AsyncMock(KubeClient)
    kube.get.side_effect = lambda resource, *_: objects[resource]
    kube.cached_items.return_value = STORED["pods"]
    kube.replace_status.side_effect = lambda run, status: run | {"status": status}
    return kube


@pytest.fixture
def head(monkeypatch):
    """A stand-in for the head pod, whose job still trains."""
    head = mock.AsyncMock(head_client.HeadClient)
    head.job.return_value = RayJob(JobPhase.ACTIVE)
    head.summary.return_value = AttemptSummary.model_validate(STORED["summary"])
    monkeypatch.setattr(head_client, "HeadClient", lambda *_: head)
    return head


def reconcile(kube):
    """Returns the seconds until the next reconcile, and the run as it is then."""
    cache = Cache()
    key = cache.on_run_event(RUN)
    cache.on_cluster_event(STORED["raycluster"])
    for pod in STORED["pods"]:
        cache.on_pod_event(pod)
    heads = head_client.HeadClients(None, Tokens(STORED["operatorKey"].encode()))
    long_polls = mock.Mock(LongPolls, load_factor=lambda: 1)
    reconciler = Reconciler(kube, cache, Site(), heads, long_polls, ConcurrencyLimit())
    with mock.patch.object(observer, "datetime") as clock:
        clock.now.return_value = datetime.fromisoformat(STORED["now"])
        return asyncio.run(reconciler.reconcile(key)), cache[key].run


def test_the_spec_and_the_status_open_with_every_field():
    spec = spec_model_for(RUN["spec"]).model_validate(RUN["spec"])
    assert lost_fields(RUN["spec"], spec.document()) == []
    assert lost_fields(RUN["status"], Status.model_validate(RUN["status"]).document()) == []


def test_the_running_attempt_is_left_alone(kube, head):
    seconds, run = reconcile(kube)
    assert run["status"]["phase"] == "Running"
    assert run["status"]["attempts"] == RUN["status"]["attempts"]
    assert seconds == QUIET_POLL.seconds
    assert {verb for verb, _, _ in kube.method_calls} <= {"get", "cached_items", "replace_status"}
    assert [verb for verb, _, _ in head.method_calls] == ["job", "summary"]


@pytest.mark.parametrize("reporter_answers", [True, False])
def test_nothing_of_the_status_is_lost(kube, head, reporter_answers):
    if not reporter_answers:
        head.summary.return_value = None
    _, run = reconcile(kube)
    assert lost_fields(by_condition_type(RUN["status"]), by_condition_type(run["status"])) == []
