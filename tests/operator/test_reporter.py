import asyncio
import io

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from nrl_api.channel import Channel
from nrl_api.events import Advanced
from nrl_api.status import Progress
from nrl_operator import head
from nrl_operator.observed import JobPhase
from nrl_operator.reporter.log_copy import LogCopy
from nrl_operator.reporter.server import application


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_a_restart_neither_loses_nor_repeats_a_byte(tmp_path):
    source, target, echo = tmp_path / "source", tmp_path / "logs/target", io.BytesIO()
    LogCopy(source, target, echo).catch_up()
    for piece in (b"one\ntw", b"o \xff\n\x1b[31mthree\n"):
        append(source, piece)
        copy = LogCopy(source, target, echo)
        copy.catch_up()
    assert target.read_bytes() == echo.getvalue() == source.read_bytes()
    assert copy.tail() == ["one", "two \ufffd", "three"]


def test_the_log_is_saved_once_the_storage_works_again(tmp_path):
    source, blocker, echo = tmp_path / "source", tmp_path / "logs", io.BytesIO()
    blocker.touch()
    append(source, b"line\n")
    copy = LogCopy(source, blocker / "target", echo)
    copy.catch_up()
    blocker.unlink()
    copy.catch_up()
    assert (blocker / "target").read_bytes() == echo.getvalue() == b"line\n"


def test_only_metrics_and_probes_need_no_token(tmp_path):
    channel = Channel(tmp_path)
    channel.send(Advanced(progress=Progress(step=2, total_steps=5, metrics={"reward": 0.5})))
    app = application(channel, LogCopy(tmp_path / "source", tmp_path / "target", io.BytesIO()), "right")

    async def scenario():
        async with TestClient(TestServer(app)) as client:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert (await client.get("/summary", headers=headers)).status == 401
                assert (await client.post("/stop", headers=headers)).status == 401
            assert not channel.stop_requested
            assert (await client.get("/healthz")).status == 200
            assert 'nrl_run_metric{name="reward"} 0.5' in await (await client.get("/metrics")).text()

            headers = {"Authorization": "Bearer right"}
            append(tmp_path / "source", b"last\n")
            summary = await (await client.get("/summary", headers=headers)).json()
            assert (summary["progress"]["step"], summary["tail"]) == (2, ["last"])
            await client.post("/stop", headers=headers)
            assert channel.stop_requested

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("code", "body", "phase"),
    [
        (200, '{"status": "RUNNING"}', JobPhase.ACTIVE),
        (200, '{"status": "FAILED", "message": "x", "end_time": 1000}', JobPhase.ENDED),
        (404, "", JobPhase.MISSING),
        (401, "", JobPhase.LOCKED_OUT),
        (500, "", JobPhase.UNKNOWN),
        (200, "<html>", JobPhase.UNKNOWN),
        (200, "[]", JobPhase.UNKNOWN),
    ],
)
def test_a_strange_answer_from_a_head_means_unknown(monkeypatch, code, body, phase):
    """Against a fake dashboard, since a real one cannot be made to give these."""

    async def answer(_):
        return web.Response(status=code, text=body)

    async def scenario():
        app = web.Application()
        app.router.add_get("/api/jobs/attempt-1", answer)
        async with aiohttp.ClientSession() as session:
            client = head.HeadClient(session, "127.0.0.1", "token")
            async with TestServer(app) as server:
                monkeypatch.setattr(head, "DASHBOARD_PORT", server.port)
                assert (await client.job(1)).phase is phase
            assert (await client.job(1)).phase is JobPhase.UNKNOWN

    asyncio.run(scenario())
