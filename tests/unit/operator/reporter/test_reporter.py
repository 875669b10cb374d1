import asyncio
import io
import os
import time

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, AttemptSummary, EvaluationsUpdate, ProgressUpdate
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.prestop import PreStopLock
from nrl_api.protocol.sandbox_pods import ReadySandbox, SandboxDemand, SandboxRoster
from nrl_api.redaction.masking import Mask
from nrl_api.status import Evaluated, Progress
from nrl_operator.controller import head_client
from nrl_operator.logs import LogForwarder
from nrl_operator.policy.observed import JobPhase
from nrl_operator.reporter.attempts import AttemptTracker
from nrl_operator.reporter.log_copy import LogCopy
from nrl_operator.reporter.server import application
from nrl_operator.transfer.queries import ReadTail
from tests.support.common import spec


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_a_restart_neither_loses_nor_repeats_a_byte(tmp_path):
    source = tmp_path / "source"
    target = tmp_path / "logs/target"
    output = io.BytesIO()
    LogCopy(source, target, LogForwarder(output), Mask()).catch_up()
    for chunk in (b"one\ntw", b"o \xff\n\x1b[31mthree\n"):
        append(source, chunk)
        copy = LogCopy(source, target, LogForwarder(output), Mask())
        copy.catch_up()
    assert target.read_bytes() == output.getvalue() == source.read_bytes()
    assert copy.tail() == ["one", "two \ufffd", "three"]


def test_the_log_is_saved_once_the_storage_works_again(tmp_path):
    source = tmp_path / "source"
    blocker = tmp_path / "logs"
    output = io.BytesIO()
    blocker.touch()
    append(source, b"line\n")
    copy = LogCopy(source, blocker / "target", LogForwarder(output), Mask())
    copy.catch_up()
    blocker.unlink()
    copy.catch_up(final=True)
    assert (blocker / "target").read_bytes() == output.getvalue() == b"line\n"


def test_a_log_that_the_program_also_writes_to_is_left_to_it_and_ours_is_complete(tmp_path):
    source = tmp_path / "source"
    target = tmp_path / "logs/attempt-1.log"
    copy = LogCopy(source, target, LogForwarder(io.BytesIO()), Mask())
    append(source, b"one\n")
    copy.catch_up()
    target.write_bytes(b"the program's own\n")
    append(source, b"two\n")
    copy.catch_up(final=True)
    assert target.read_bytes() == b"the program's own\n"
    assert ReadTail(attempt=1, size=99).execute(tmp_path).text == "one\ntwo\n"


@pytest.fixture
def attempts(tmp_path):
    return AttemptTracker(tmp_path, tmp_path / "ray", io.BytesIO())


def job(number, run="a"):
    return f"{run}-attempt-{number}"


def job_config(folder, number, run="a"):
    places = {"run_directory": folder / run, "channel": folder / job(number, run), "door": folder / "door"}
    return JobConfig(name="run", attempt=number, spec=spec(), **{key: str(path) for key, path in places.items()})


def begin(attempts, folder, number, run="a"):
    attempts.register(job(number, run), job_config(folder, number, run))
    return Channel(folder / job(number, run), number)


def driver_prints(folder, name, data, session="2026-01-01_1"):
    logs = folder / "ray" / f"session_{session}" / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    append(logs / f"job-driver-{name}.log", data)


@pytest.fixture
def with_client(attempts, monkeypatch):
    """Runs a scenario with the operator's own client, against the real server."""

    def run(scenario):
        async def main():
            async with aiohttp.ClientSession() as session, TestServer(application(attempts, "right")) as server:
                monkeypatch.setattr(head_client, "REPORTER_PORT", server.port)
                await scenario(lambda number: head_client.HeadClient(session, "127.0.0.1", "right", job(number)))

        asyncio.run(main())

    return run


@pytest.mark.integration
def test_a_long_poll_delays_a_new_step_but_not_a_dead_driver(tmp_path, attempts, with_client):
    channel = begin(attempts, tmp_path, 1)
    prestop_lock = PreStopLock(tmp_path / "door")
    prestop_lock.folder.mkdir()

    async def scenario(client):
        first = await client(1).long_poll("", 30)
        prestop_lock.hold()
        polling = asyncio.create_task(client(1).long_poll(first.mark, 0))
        assert not (await asyncio.wait([polling], timeout=0.7))[0]
        channel.send(ProgressUpdate(progress=Progress(step=1)))
        second = await asyncio.wait_for(polling, 5)
        assert first.over is False
        assert second.over is False
        assert second.mark != first.mark

        polling = asyncio.create_task(client(1).long_poll(second.mark, 30))
        channel.send(ProgressUpdate(progress=Progress(step=2)))
        assert not (await asyncio.wait([polling], timeout=0.7))[0]
        prestop_lock._hold.close()
        assert (await asyncio.wait_for(polling, 5)).over

    with_client(scenario)


def test_only_metrics_and_probes_need_no_token(tmp_path, attempts):
    for number, reward in [(9, 0.25), (10, 0.5)]:
        channel = begin(attempts, tmp_path, number)
        channel.send(ProgressUpdate(progress=Progress(step=2, total_steps=5, metrics={"reward": reward})))
        channel.send(
            EvaluationsUpdate(
                evaluations=[Evaluated(step=step, metrics={"eval/test/pass@4": step / 8}) for step in (0, 2)]
            )
        )

    async def scenario():
        async with TestClient(TestServer(application(attempts, "right"))) as client:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                for method, verb in [
                    ("GET", "/summary"),
                    ("GET", "/news"),
                    ("POST", "/stop"),
                    ("POST", "/save"),
                    ("POST", "/recorded"),
                    ("PUT", ""),
                ]:
                    path = f"/jobs/{job(10)}{verb}"
                    assert (await client.request(method, path, headers=headers, json={"request": "a"})).status == 401
            assert (await client.get("/healthz")).status == 200
            assert set((await (await client.get("/metrics")).text()).splitlines()) >= {
                'nrl_run_metric{name="reward"} 0.5',
                'nrl_run_evaluation{name="eval/test/pass@4"} 0.25',
                "nrl_run_evaluated_step 2.0",
            }

    asyncio.run(scenario())
    assert channel.stop_requested is False
    assert channel.save_request is None


def test_requests_reach_only_their_attempt_even_before_it_begins(tmp_path, attempts, with_client):
    async def scenario(client):
        await client(1).request_stop()
        await client(2).request_save("first")
        await client(2).request_save("second")

    with_client(scenario)
    channels = [begin(attempts, tmp_path, *which) for which in ([1], [2], [1, "b"])]
    asked = [(channel.stop_requested, channel.save_request) for channel in channels]
    assert asked == [(True, None), (False, "second"), (False, None)]


def test_a_result_is_reported_only_with_its_log_saved_and_is_not_the_next_attempts(tmp_path, attempts, with_client):
    channel = begin(attempts, tmp_path, 1)

    async def scenario(client):
        assert (await client(1).summary()).ended is None
        driver_prints(tmp_path, job(1), b"last\n")
        channel.send(AttemptEnded(outcome="Failed", cause="GpuFault", message="Xid 79"))
        summary = await client(1).summary()
        assert summary.ended.cause == "GpuFault"
        assert summary.tail == ["last"]
        assert (tmp_path / "a/logs/attempt-1.log").read_bytes() == b"last\n"
        assert await client(2).summary() == AttemptSummary()

    with_client(scenario)


def test_the_summary_says_for_how_long_the_driver_has_been_silent(tmp_path, attempts):
    channel = begin(attempts, tmp_path, 1)
    channel.heartbeat()
    os.utime(channel.heartbeat_file, (time.time() - 100,) * 2)
    assert 100 <= attempts.summary(job(1)).silent_seconds < 160


def test_the_reporter_stays_until_its_result_is_in_the_status(tmp_path, attempts, with_client):
    """The operator reads twice before it ends an attempt, and again if its write is refused."""

    async def scenario(client):
        for number in (1, 2):
            channel = begin(attempts, tmp_path, number)
            await client(number).confirm_result_recorded()
            assert not attempts.has_unrecorded_result()
            channel.send(AttemptEnded(outcome="Stopped", message="saved"))
            assert not attempts.summary_for_operator(job(number), with_result=False).ended
            for _ in range(2):
                assert (await client(number).summary()).ended
                assert attempts.has_unrecorded_result()
            await client(number).confirm_result_recorded()
            assert not attempts.has_unrecorded_result()

    with_client(scenario)


def test_each_attempt_of_each_run_has_its_own_log_also_after_restarts(tmp_path, attempts):
    for which in ([1], [2], [10], [1, "b"]):
        begin(attempts, tmp_path, *which)
    driver_prints(tmp_path, job(1), b"one\n")
    attempts.catch_up()
    driver_prints(tmp_path, job(1), b"late\n")
    driver_prints(tmp_path, job(2), b"two\n")
    driver_prints(tmp_path, job(10), b"ten\n", session="2026-01-02_1")
    (tmp_path / "ray/session_latest").symlink_to("session_2026-01-02_1")
    attempts.catch_up()
    (tmp_path / "ray/session_latest").unlink()
    driver_prints(tmp_path, job(10), b"more\n", session="2026-01-02_1")
    driver_prints(tmp_path, job(1, "b"), b"other\n", session="2026-01-02_1")
    AttemptTracker(tmp_path, tmp_path / "ray", io.BytesIO()).catch_up()
    saved = {f"{path.parts[-3]}/{path.stem}": path.read_text() for path in tmp_path.glob("?/logs/*.log")}
    assert saved == {
        "a/attempt-1": "one\nlate\n",
        "a/attempt-2": "two\n",
        "a/attempt-10": "ten\nmore\n",
        "b/attempt-1": "other\n",
    }


@pytest.mark.parametrize(
    ("code", "body", "phase"),
    [
        (200, '{"status": "RUNNING"}', JobPhase.ACTIVE),
        (200, '{"status": "FAILED", "message": "x", "end_time": 1000}', JobPhase.ENDED),
        (404, "", JobPhase.MISSING),
        (403, "RBAC: access denied", JobPhase.UNKNOWN),
        (500, "", JobPhase.UNKNOWN),
        (200, "<html>", JobPhase.UNKNOWN),
        (200, "[]", JobPhase.UNKNOWN),
    ],
)
def test_a_strange_response_from_a_head_means_unknown(monkeypatch, code, body, phase):
    """Against a fake dashboard, since a real one cannot be made to give these."""

    async def answer(_):
        return web.Response(status=code, text=body)

    async def scenario():
        app = web.Application()
        app.router.add_get("/api/jobs/attempt-1", answer)
        async with aiohttp.ClientSession() as session:
            client = head_client.HeadClient(session, "127.0.0.1", "token", "attempt-1")
            async with TestServer(app) as server:
                monkeypatch.setattr(head_client, "DASHBOARD_PORT", server.port)
                assert (await client.job()).phase is phase
            assert (await client.job()).phase is JobPhase.UNKNOWN

    asyncio.run(scenario())


def test_the_reporter_relays_what_is_said_of_sandboxes_in_both_directions(tmp_path, attempts, with_client):
    channel = begin(attempts, tmp_path, 1)
    roster = SandboxRoster(mark="abc", ready=[ReadySandbox(slot=0, uid="u", address="10.0.0.1")])
    demand = SandboxDemand(images={3: "task:1"}, discarded=["u"])

    async def scenario(client):
        await client(1).send_roster(roster)
        channel.sandbox_demand.write(demand)
        summary = await client(1).summary()
        assert channel.sandbox_roster.read() == roster
        assert summary.roster_mark == "abc"
        assert summary.sandbox_demand == demand

    with_client(scenario)
