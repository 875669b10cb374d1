import asyncio
import io
import os
import time

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from nrl_api.channel import Channel
from nrl_api.events import Advanced, Ended, Summary
from nrl_api.run_directory import RunDirectory
from nrl_api.status import Progress
from nrl_operator import head
from nrl_operator.observed import JobPhase
from nrl_operator.reporter.attempts import Attempts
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
    copy.catch_up(now=True)
    assert (blocker / "target").read_bytes() == echo.getvalue() == b"line\n"


@pytest.fixture
def attempts(tmp_path):
    return Attempts(tmp_path, tmp_path / "ray", RunDirectory(tmp_path / "run"), io.BytesIO())


def driver_prints(folder, attempt, data, session="2026-01-01_1"):
    logs = folder / "ray" / f"session_{session}" / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    append(logs / f"job-driver-attempt-{attempt}.log", data)


@pytest.fixture
def with_client(attempts, monkeypatch):
    """Runs a scenario with the operator's own client, against the real server."""

    def run(scenario):
        async def main():
            async with aiohttp.ClientSession() as session, TestServer(application(attempts, "right")) as server:
                monkeypatch.setattr(head, "REPORTER_PORT", server.port)
                await scenario(head.HeadClient(session, "127.0.0.1", "right"))

        asyncio.run(main())

    return run


def test_only_metrics_and_probes_need_no_token(tmp_path, attempts):
    for number, reward in [(9, 0.25), (10, 0.5)]:
        Channel(tmp_path, number).send(Advanced(progress=Progress(step=2, total_steps=5, metrics={"reward": reward})))
        driver_prints(tmp_path, number, b"line\n")
    attempts.copy_logs()

    async def scenario():
        async with TestClient(TestServer(application(attempts, "right"))) as client:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                for method, verb in [("GET", "summary"), ("POST", "stop"), ("POST", "save")]:
                    path = f"/attempts/10/{verb}"
                    assert (await client.request(method, path, headers=headers, json={"request": "a"})).status == 401
            assert (await client.get("/healthz")).status == 200
            assert 'nrl_run_metric{name="reward"} 0.5' in await (await client.get("/metrics")).text()

    asyncio.run(scenario())
    assert (Channel(tmp_path, 10).stop_requested, Channel(tmp_path, 10).save_request) == (False, None)


def test_requests_reach_only_their_attempt(tmp_path, with_client):
    async def scenario(client):
        await client.request_stop(1)
        await client.request_save(2, "first")
        await client.request_save(2, "second")

    with_client(scenario)
    channels = [Channel(tmp_path, number) for number in (1, 2)]
    assert [(each.stop_requested, each.save_request) for each in channels] == [(True, None), (False, "second")]


def test_an_ending_is_told_only_with_its_log_saved_and_is_not_the_next_attempts(tmp_path, with_client):
    async def scenario(client):
        assert (await client.summary(1)).ended is None
        driver_prints(tmp_path, 1, b"last\n")
        Channel(tmp_path, 1).send(Ended(outcome="Failed", cause="GpuFault", message="Xid 79"))
        summary = await client.summary(1)
        assert (summary.ended.cause, summary.tail) == ("GpuFault", ["last"])
        assert (tmp_path / "run/logs/attempt-1.log").read_bytes() == b"last\n"
        assert await client.summary(2) == Summary()

    with_client(scenario)


def test_the_summary_says_for_how_long_the_driver_has_been_silent(tmp_path, with_client):
    Channel(tmp_path, 1).pulse()
    os.utime(tmp_path / "pulse-1", (time.time() - 100,) * 2)

    async def scenario(client):
        assert 100 <= (await client.summary(1)).silent_seconds < 160

    with_client(scenario)


def test_an_ending_is_unread_until_the_operator_has_fetched_it(tmp_path, attempts):
    for number in (1, 2):
        driver_prints(tmp_path, number, b"line\n")
        attempts.copy_logs()
        attempts.tell(number, attempts.channel(number).summary())
        assert not attempts.has_unread_ending()
        Channel(tmp_path, number).send(Ended(outcome="Stopped", message="saved"))
        assert attempts.has_unread_ending()
        attempts.tell(number, attempts.channel(number).summary())
        assert not attempts.has_unread_ending()


def test_each_attempt_has_its_own_log_also_after_ray_has_restarted(tmp_path, attempts):
    driver_prints(tmp_path, 1, b"one\n")
    attempts.copy_logs()
    driver_prints(tmp_path, 1, b"late\n")
    driver_prints(tmp_path, 2, b"two\n")
    driver_prints(tmp_path, 10, b"ten\n", session="2026-01-02_1")
    (tmp_path / "ray/session_latest").symlink_to("session_2026-01-02_1")
    attempts.copy_logs()
    (tmp_path / "ray/session_latest").unlink()
    driver_prints(tmp_path, 10, b"more\n", session="2026-01-02_1")
    attempts.copy_logs()
    saved = {path.name: path.read_text() for path in (tmp_path / "run/logs").iterdir()}
    assert saved == {"attempt-1.log": "one\nlate\n", "attempt-2.log": "two\n", "attempt-10.log": "ten\nmore\n"}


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
