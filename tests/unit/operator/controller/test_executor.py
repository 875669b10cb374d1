"""Each action becomes requests, to stand-ins for the API server and the head pod."""

import asyncio
import logging
from typing import get_args
from unittest import mock

import pytest

from nrl_api.protocol.sandbox_pods import SandboxRoster
from nrl_operator.controller.executor import Executor
from nrl_operator.controller.head_client import HeadClient, HeadClients
from nrl_operator.controller.tokens import Tokens
from nrl_operator.kube.client import ApiError, KubeClient
from nrl_operator.manifests.inputs import Site
from nrl_operator.manifests.services import pod_names
from nrl_operator.policy import actions
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec
from tests.support.operator.situations import NEW, NOW, WORKER

RUN = spec(services=[SANDBOX])
JOB = actions.JobAddress("run-1-attempt-1", "10.0.0.1")
PREREQUISITES = ["create secrets", "create networkpolicies", "create networkpolicies"]
CASES = [
    (actions.CreatePreflight(RUN, Site(), 1, "preflight"), ["create pods"]),
    (actions.DeletePreflights((WORKER,)), ["delete pods"]),
    (actions.CreateCluster(RUN, Site(), 1, (), None, None), [*PREREQUISITES, "create rayclusters"]),
    (actions.DeleteCluster("uid"), ["delete rayclusters"]),
    (actions.ReleaseCluster("uid", Site(), NOW), [*PREREQUISITES[1:], "patch rayclusters"]),
    (actions.AdoptCluster("uid", RUN, Site()), [*PREREQUISITES, "patch rayclusters"]),
    (actions.ScaleRollout("uid", 2, ()), ["patch rayclusters"]),
    (
        actions.SyncServices("uid", RUN, Site(), tuple(pod_names(NEW.owner, RUN)), (WORKER,)),
        ["delete pods", "create services", "create pods"],
    ),
    (actions.ForceDeletePods((WORKER,)), ["delete pods by force"]),
    (actions.VacateNodes((WORKER,)), ["delete pods"]),
    (actions.RestoreToken(), ["create secrets"]),
    (actions.DeleteRun(), ["delete rlruns"]),
    (actions.SubmitJob(JOB, RUN, 1, None), ["submit"]),
    (actions.RequestStop(JOB), ["request_stop"]),
    (actions.RequestSave(JOB, "a"), ["request_save"]),
    (actions.StopJob(JOB), ["stop_job"]),
]


def requests_for(action):
    kube = mock.AsyncMock(KubeClient)
    head = mock.AsyncMock(HeadClient)
    head.submit.return_value = None
    tokens = Tokens(b"key")
    executor = Executor(kube, HeadClients(None, tokens), tokens)
    with mock.patch("nrl_operator.controller.head_client.HeadClient", return_value=head):
        assert asyncio.run(executor.execute(NEW.owner, action)) is None
    requests = [
        f"{verb} {arguments[0].plural}{' by force' if options.get('force') else ''}"
        for verb, arguments, options in kube.method_calls
    ]
    return requests + [verb for verb, _, _ in head.method_calls]


@pytest.mark.parametrize(("action", "requests"), CASES, ids=[type(action).__name__ for action, _ in CASES])
def test_an_action_makes_its_requests(action, requests):
    assert requests_for(action) == requests


def test_every_action_has_a_case():
    assert {type(action) for action, _ in CASES} == set(get_args(actions.Action))


def test_an_action_for_a_head_that_is_gone_is_logged(caplog):
    with caplog.at_level(logging.INFO):
        assert requests_for(actions.RequestStop(actions.JobAddress(JOB.job_id, head_ip=None))) == []
    assert "ns/run has no reachable head pod, so RequestStop was not sent" in caplog.text


def test_a_cluster_is_not_released_without_network_policies_of_its_own():
    kube = mock.AsyncMock(KubeClient, **{"create.side_effect": ApiError(500, "etcd is slow")})
    executor = Executor(kube, HeadClients(None, Tokens(b"key")), Tokens(b"key"))
    with pytest.raises(ApiError):
        asyncio.run(executor.execute(NEW.owner, actions.ReleaseCluster("uid", Site(), NOW)))
    kube.patch.assert_not_called()


@pytest.mark.parametrize(
    ("error", "row_image", "is_final", "ends_the_run"),
    [
        (ApiError(403, "exceeded quota: team"), None, False, False),
        (ApiError(500, "etcd is slow"), "task:1", False, False),
        (ApiError(403, "the webhook denied the image"), "task:1", True, False),
        (ApiError(422, "the image is invalid"), "task:1", True, False),
        (ApiError(422, "the pod is invalid"), None, True, True),
    ],
)
def test_the_job_learns_why_a_sandbox_cannot_be_created(error, row_image, is_final, ends_the_run):
    kube = mock.AsyncMock(KubeClient, **{"create.side_effect": [error, True]})
    head = mock.AsyncMock(HeadClient)
    executor = Executor(kube, HeadClients(None, Tokens(b"key")), Tokens(b"key"))
    missing = {0: row_image, 1: row_image, 2: "other:1"}
    action = actions.SyncSandboxes("uid", spec(sandbox={}), Site(), {}, missing, (WORKER,), JOB, SandboxRoster())
    with mock.patch("nrl_operator.controller.head_client.HeadClient", return_value=head):
        action_error = asyncio.run(executor.sync_sandboxes(NEW.owner, action))
    assert action_error == actions.ActionError(f"Cannot create a sandbox pod: {error}", permanent=ends_the_run)
    assert [verb for verb, _, _ in kube.method_calls] == ["create", "create", "delete"]
    (roster,) = head.send_roster.call_args.args
    assert [(problem.slot, problem.final) for problem in roster.problems] == [(0, is_final), (1, is_final)]
