"""A fault of the infrastructure replays an episode, and never reaches the model or a reward.

The engines and the sandboxes are stand-ins. The services are real servers on loopback.
"""

import asyncio
import contextlib
import random
import socket
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import pytest
import requests

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rollout.episodes import lockstep, runner
from nrl_trainer.sandboxes.protocol import CommandResult
from tests.support.trainer.workflow_bench import END, ON_GPUS, WorkflowBench, call

WITH_SANDBOXES = {"sandbox": {"size": 2}}
WITH_SERVICE = {"services": [{"name": "grader", "image": "grader", "port": 80}]}
BOTH_WAYS = pytest.mark.parametrize("hardware", [{}, ON_GPUS], ids=["lockstep", "free"])


class EchoSandbox:
    def __init__(self, pool):
        self._pool = pool
        self._is_closed = False

    def run(self, command, stdin, timeout, env):
        if self._pool.is_lost():
            self._pool.num_lost += 1
            raise InfrastructureFault("its sandbox was lost")
        return CommandResult(0, f"ran {command}", "")

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self._pool.free.release()


class EchoPool:
    def __init__(self, size=2, is_lost=lambda: False):
        self.free = threading.Semaphore(size)
        self.is_lost = is_lost
        self.num_lost = 0
        self.images = []

    def acquire(self, image=None):
        self.images.append(image)
        self.free.acquire()
        return EchoSandbox(self)


@pytest.fixture(autouse=True)
def replays_without_delay(monkeypatch):
    monkeypatch.setattr(runner, "_REPLAY_DELAY_SECONDS", (0,) * len(runner._REPLAY_DELAY_SECONDS))


def shell_then_answer(prompt):
    return f"done{END}" if "<tool_response>" in prompt.rpartition("question")[2] else call("shell", command="ls") + END


def finish(bench, on_poll=lambda: None, **request):
    rollout_request = bench.request(**request)
    with contextlib.closing(bench.sampler) as sampler:
        sampler.submit(rollout_request)
        while (progress := sampler.poll(rollout_request)).groups is None:
            on_poll()
    return progress


def with_shell(episode):
    episode.chat(tools=["shell"])
    return episode.random.random()


async def with_shell_awaited(episode):
    await episode.chat(tools=["shell"])
    return episode.random.random()


def catching_everything(episode):
    episode.chat()
    with contextlib.suppress(BaseException):
        episode.sandbox.run("ls")
        return 1
    return 0


@BOTH_WAYS
@pytest.mark.parametrize("solve", [with_shell, with_shell_awaited, catching_everything])
def test_lost_sandboxes_change_no_episode_and_are_counted(solve, hardware):
    def run(share_lost):
        draw = random.Random(0)
        pool = EchoPool(is_lost=lambda: draw.random() < share_lost)
        bench = WorkflowBench(solve, shell_then_answer, changes=WITH_SANDBOXES | hardware, sandboxes=pool, retries=0)
        return finish(bench, rows=3, size=3), pool, bench.engines

    undisturbed, _, engines = run(0)
    disturbed, pool, disturbed_engines = run(0.4)
    assert [len(group.episodes) for group in undisturbed.groups] == [3, 3, 3]
    assert disturbed.groups == undisturbed.groups
    assert undisturbed.num_replays == 0
    assert disturbed.num_replays == pool.num_lost > 0
    assert len(disturbed_engines.requests) == len(engines.requests)


def test_in_lockstep_a_pool_that_stays_short_of_a_sandbox_does_not_stall_the_run(monkeypatch, caplog):
    monkeypatch.setattr(lockstep, "_SANDBOX_WAIT_SECONDS", 0.3)
    deadline = time.monotonic() + 30

    def require_time_left():
        assert time.monotonic() < deadline

    bench = WorkflowBench(with_shell, shell_then_answer, changes=WITH_SANDBOXES, sandboxes=EchoPool(size=1))
    progress = finish(bench, require_time_left, rows=2, size=3)
    assert [len(group.episodes) for group in progress.groups] == [3, 3]
    assert caplog.text.count("Sandboxes are lacking") == 1


def test_sandboxes_that_stay_lost_end_the_attempt_as_a_fault_of_the_infrastructure():
    pool = EchoPool(is_lost=lambda: True)
    with pytest.raises(RetryableError, match="its sandbox was lost") as failure:
        finish(WorkflowBench(with_shell, shell_then_answer, changes=WITH_SANDBOXES, sandboxes=pool))
    assert failure.value.kind.budget == Cause.POD_LOST.budget == "infrastructure"


def test_a_tool_without_a_pool_fails_the_run_and_does_not_tell_the_model():
    bench = WorkflowBench(with_shell, shell_then_answer)
    with pytest.raises(UserError, match="the run has none; add sandbox"):
        finish(bench)
    assert len(bench.engines.requests) == 1


def test_waiting_for_a_sandbox_is_not_timed_and_a_row_chooses_its_image():
    pool = EchoPool(size=0)
    threading.Timer(1.3, pool.free.release).start()
    changes = {"sandbox": {"imageColumn": "Box"}}
    bench = WorkflowBench(with_shell, shell_then_answer, changes=changes, sandboxes=pool, timeoutSeconds=1, retries=0)
    (group,) = finish(bench, columns={"box": "task:1"}).groups
    assert len(group.episodes) == 1
    assert pool.images == ["task:1"]


@BOTH_WAYS
def test_neither_the_number_of_workers_nor_their_loss_changes_an_episode(hardware):
    def solve(episode):
        for _ in range(episode.random.randint(2, 4)):
            time.sleep(0.04)
            episode.chat(str(episode.random.random()))
        return episode.random.random()

    alone = WorkflowBench(solve, changes=hardware, concurrency=5)
    expected = finish(alone, rows=3, size=3)
    shared = WorkflowBench(solve, changes=hardware, concurrency=5, workers=3, retries=0)
    losses = iter(range(2))

    def replace_a_worker():
        if next(losses, None) is not None:
            shared.pool.lose(shared.pool.workers[0])
            shared.pool.add_worker()

    disturbed = finish(shared, replace_a_worker, rows=3, size=3)
    assert disturbed.groups == expected.groups
    assert disturbed.num_replays > 0
    if not hardware:
        assert shared.engines.batches == alone.engines.batches


@pytest.fixture
def service(monkeypatch):
    """A server that meets each request as the next of its `mishaps` says, and then answers well."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            mishap = server.mishaps.pop(0) if server.mishaps else 200
            if mishap == "hang":
                time.sleep(0.4)
            elif mishap != "hang up":
                self.send_response(mishap)
                self.send_header("Content-Length", "2")
                self.end_headers()
                self.wfile.write(b"ok")

        def log_message(self, *_):
            """Keeps the test's output clean."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NRL_GRADER_URL", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def get_by_requests(url):
    response = requests.get(url, timeout=0.2)
    response.raise_for_status()
    return response.text


def get_by_httpx(url):
    return httpx.get(url, timeout=0.2, verify=False).raise_for_status().text


def get_by_urllib(url):
    with urllib.request.urlopen(url, timeout=0.2) as response:
        return response.read().decode()


def get_by_aiohttp(url):
    async def get():
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(0.2), raise_for_status=True) as session,
            session.get(url) as response,
        ):
            return await response.text()

    return asyncio.run(get())


def tool_result(get, url):
    """Returns what the model reads of a tool that gets the URL, and how often the episode was replayed."""

    def grade() -> str:
        """Asks the service."""
        return get(url)

    def solve(episode):
        episode.chat(tools=[grade])

    def script(prompt):
        return f"done{END}" if "<tool_response>" in prompt.rpartition("question")[2] else call("grade") + END

    progress = finish(WorkflowBench(solve, script, changes=WITH_SERVICE, retries=0))
    return progress.groups[0].episodes[0].messages[1]["content"], progress.num_replays


@pytest.mark.parametrize("get", [get_by_requests, get_by_httpx, get_by_urllib, get_by_aiohttp])
def test_an_outage_of_a_service_is_replayed_and_its_answers_are_results(service, get):
    service.mishaps = ["hang up", "hang up", 503, "hang"]
    text, num_replays = tool_result(get, service.url)
    assert text == "ok"
    assert num_replays >= 3  # aiohttp tries once more by itself.

    service.mishaps = [400]
    text, num_replays = tool_result(get, service.url)
    assert "400" in text
    assert num_replays == 0


def test_a_time_out_that_repeats_is_the_programs_result(service):
    service.mishaps = ["hang", "hang"]
    text, num_replays = tool_result(get_by_requests, service.url)
    assert text.startswith("Error: ReadTimeout")
    assert num_replays == 1


def test_a_server_that_is_no_service_of_the_run_is_the_tools_own_affair(service):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        text, num_replays = tool_result(get_by_requests, f"http://127.0.0.1:{closed_port.getsockname()[1]}")
    assert text.startswith("Error: ConnectionError")
    assert num_replays == 0
