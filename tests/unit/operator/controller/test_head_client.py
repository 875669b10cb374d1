"""Submitting to a head. Its dashboard is a fake, since no Ray without tokens is installed."""

import asyncio
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from nrl_operator.controller import head_client
from nrl_operator.manifests import jobs
from nrl_operator.policy.actions import ActionError
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec
from tests.support.operator.situations import DELETE, NEW, SUBMITTING, action_type, condition, decide_with


def submit(monkeypatch, code_without_token):
    """Returns the error, and the methods of the requests that came with the token."""
    authorized = []

    async def answer(request):
        if "Authorization" not in request.headers:
            return web.Response(status=code_without_token)
        authorized.append(request.method)
        return web.Response(status=202 if request.method == "PUT" else 200)

    async def scenario():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        async with aiohttp.ClientSession() as session, TestServer(app) as server:
            monkeypatch.setattr(head_client, "DASHBOARD_PORT", server.port)
            monkeypatch.setattr(head_client, "REPORTER_PORT", server.port)
            client = head_client.HeadClient(session, "127.0.0.1", "token", "attempt-1")
            return await client.submit(jobs.job_config(NEW.owner, spec(), 1))

    return asyncio.run(scenario()), authorized


def test_a_ray_that_demands_the_token_gets_the_job(monkeypatch):
    assert submit(monkeypatch, 401) == (None, ["PUT", "POST"])


@pytest.mark.parametrize(("code", "permanent"), [(200, True), (403, False), (503, False)])
def test_nothing_is_submitted_to_any_other(monkeypatch, code, permanent):
    action_error, authorized = submit(monkeypatch, code)
    assert action_error.permanent is permanent
    assert authorized == []


def test_a_trainer_is_not_told_of_settings_that_only_pods_have():
    run = spec(fsGroup=1000, services=[SANDBOX | {"allowEgress": True}])
    sent = jobs.job_config(NEW.owner, run, 1).dumps()
    assert "fsGroup" not in sent
    assert "allowEgress" not in sent


def test_an_open_ray_fails_the_run_and_is_not_kept():
    submitting = replace(SUBMITTING, spec=spec(keepClusterSeconds=600))
    decision = decide_with(submitting, action_error=ActionError("Ray answers without the run's token", permanent=True))
    assert condition(decision.status, "Failed").reason == "BadSetup"
    assert action_type(decision) is DELETE
