"""Metrics, logs, and what a head that sends junk can do to a status."""

import asyncio
import io
import json
import logging
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client import REGISTRY

from nrl_api.status import Progress
from nrl_operator import logs, metrics
from nrl_operator.controller import head_client
from nrl_operator.policy.decide import decide
from nrl_operator.reporter.metrics import run_metrics
from tests.support.operator.situations import HEAD, RECOVERING, RUNNING, WORKER, after, at, ended, training


def test_a_runs_series_go_when_it_ends():
    def series(observed):
        run = {"metadata": {"namespace": "ns", "name": "run"}, "status": observed.status.document()}
        families = metrics.RunsCollector(lambda: [run]).collect()
        return {
            (sample.name, *sample.labels.values()) for family in families for sample in family.samples if sample.value
        }

    assert series(RUNNING) >= {("nrl_runs", "Running"), ("nrl_run_phase", "ns", "run", "Running")}
    assert series(after(replace(RUNNING, **ended("Succeeded")))) == {("nrl_runs", "Succeeded")}


def test_restarts_and_gpu_hours_are_counted_once():
    def restarts():
        return REGISTRY.get_sample_value("nrl_restarts_total", {"cause": "Crashed"})

    before = restarts()
    metrics.count_status_change("counted", RUNNING.status, RECOVERING.status)
    metrics.count_status_change("counted", RECOVERING.status, RECOVERING.status)
    holding = after(replace(RUNNING, pods=(HEAD, replace(WORKER, gpus=8))))
    for _ in range(2):
        old = holding.status
        holding = after(replace(holding, now=at(1800)))
        metrics.count_status_change("counted", old, holding.status)
    assert restarts() - before == 1
    assert REGISTRY.get_sample_value("nrl_gpu_hours_total", {"namespace": "counted"}) == 4


def test_a_runs_own_metrics():
    last = {"reward": 0.5, "tokens": 600, "stepSeconds": 3, "learnSeconds": 2}
    value = run_metrics(training(progress=Progress(step=7, metrics=last))).get_sample_value
    assert [value(f"nrl_run_{name}") for name in ("step", "reward", "tokens_per_second")] == [7, 0.5, 200]
    assert [value("nrl_run_phase_seconds", {"phase": phase}) for phase in ("learn", "step")] == [2, None]


def test_a_runs_speed_has_series_of_its_own_where_it_is_known():
    def series(**last):
        return run_metrics(training(progress=Progress(step=7, metrics=last))).get_sample_value

    on_gpus = series(mfu=0.41, tokensPerSecondPerGpu=24000)
    assert on_gpus("nrl_run_mfu") == 0.41
    assert on_gpus("nrl_run_tokens_per_second_per_gpu") == 24000
    assert series(tokensPerSecondPerGpu=300)("nrl_run_mfu") is None


def test_json_logs_have_one_object_a_line(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging, "captureWarnings", lambda capture: None)
    logs.configure("WARNING", "json")
    logging.getLogger("test").error("two\nlines", exc_info=ValueError("why"), extra=logs.run_fields("ns", "run"))
    line = json.loads(capsys.readouterr().err)
    assert [line[key] for key in ("message", "run", "exception")] == ["two\nlines", "run", "ValueError: why"]
    forwarder = logs.LogForwarder(output := io.BytesIO(), {"attempt": 2})
    for chunk in (b"caf\xc3", b'\xa9 "a"\nsec', b"ond\n"):
        forwarder.write(chunk)
    assert [json.loads(record)["message"] for record in output.getvalue().splitlines()] == ['café "a"', "second"]


@pytest.mark.parametrize(
    ("body", "step"),
    [
        ("[" * 100_000, 3),
        ("x" * 2**22, 3),
        ('{"progress": {"step": 4, "metrics": {"reward": NaN}}}', 3),
        (json.dumps({"message": "\ud800", "progress": {"step": 10**40}}), 2**53),
        (json.dumps({"commit": "c" * 900_000, "evaluations": [{"step": 1, "metrics": {}}] * 500}), 3),
        (json.dumps({"checkpoints": [{"step": 1, "path": "p" * 20_000}] * 40}), 3),
    ],
    ids=range(6),
)
def test_junk_from_a_reporter_leaves_a_status_that_can_be_stored(monkeypatch, body, step):
    async def answer(_):
        return web.Response(text=body)

    async def scenario():
        app = web.Application()
        app.router.add_get("/jobs/job/summary", answer)
        async with aiohttp.ClientSession() as session, TestServer(app) as server:
            monkeypatch.setattr(head_client, "REPORTER_PORT", server.port)
            return await head_client.HeadClient(session, "127.0.0.1", "token", "job").summary()

    status = decide(replace(RUNNING, summary=asyncio.run(scenario()))).status
    assert status.phase == "Running"
    assert status.progress.step == step
    assert len(status.model_dump_json()) < 50_000
