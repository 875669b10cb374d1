"""The client against a stand-in for an agent, which breaks the protocol."""

import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_pod.sandbox import wire
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes import client
from nrl_trainer.sandboxes.protocol import CommandResult

OPEN, DATA, CREDIT, END, CLOSE, HEARTBEAT = range(1, 7)
HELLO = wire.GREETING + b"c" * wire.CHALLENGE_BYTES
RESULT = {"exit_code": 0, "timed_out": False, "stdout_size": 1, "size": 2}


def frame(kind, data=b"", stream=1, count=None):
    return struct.pack("!BII", kind, stream, len(data) if count is None else count) + data


def message(value, stream=1):
    text = value if isinstance(value, bytes) else json.dumps(value).encode()
    return frame(DATA, struct.pack("!I", len(text)) + text, stream)


@pytest.fixture
def leased():
    ours, agent = socket.socketpair()
    agent.settimeout(10)
    agent.sendall(HELLO + wire.GRANTED)
    with client.lease(ours, "the sandbox", SandboxPoolSpec()) as sandbox, agent:
        agent.recv(wire.CHALLENGE_BYTES)
        yield sandbox, agent


def answered_with(leased, answer):
    sandbox, agent = leased
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sandbox.run, "true", timeout=0.01)
        agent.recv(1)
        agent.sendall(answer)
        return running.result()


def test_a_proper_answer_is_taken(leased):
    assert answered_with(leased, message(RESULT) + frame(DATA, b"ab")) == CommandResult(0, "a", "b")


BAD_ANSWERS = {
    "no frame": (b"HTTP/1.1 400 Bad Request\r\n", "malformed frame"),
    "huge frame": (frame(DATA, count=2**32 - 1), "malformed frame"),
    "unearned credit": (frame(CREDIT, count=100_000), "malformed frame"),
    "stream of ours": (frame(OPEN, stream=3), "malformed frame"),
    "huge message": (frame(DATA, b"\xff\xff\xff\xff"), "message is too long"),
    "huge output": (message(RESULT | {"size": 10**12}), "answer is too long"),
    "no JSON": (message(b"\xff{"), "no JSON object"),
    "deep JSON": (message(b"[" * 4000), "no JSON object"),
    "wrong type": (message(RESULT | {"size": 0, "exit_code": "0"}), "no valid exit_code"),
    "short output": (message(RESULT) + frame(END), "ended early"),
    "no answer": (frame(CLOSE), "stream is closed"),
}


@pytest.mark.parametrize(("answer", "reason"), BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_a_bad_answer_loses_the_sandbox(leased, answer, reason):
    with pytest.raises(InfrastructureFault, match=f"the sandbox is lost: .*{reason}"):
        answered_with(leased, answer)
    with pytest.raises(InfrastructureFault, match=reason):
        leased[0].read("a")


def test_an_agent_that_never_answers_is_given_up(leased, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(client, "_GRACE_SECONDS", 0.1)
    with pytest.raises(InfrastructureFault, match="does not answer"):
        answered_with(leased, frame(HEARTBEAT))


def test_a_stream_stores_no_more_than_its_window():
    stream = wire.Stream(wire.Connection(print, is_client=True), 1)
    chunk = bytes(wire.CHUNK_BYTES)
    assert [stream.on_frame(DATA, len(chunk), chunk) for _ in range(3)] == [True, True, False]


def test_a_tunnel_to_a_port_that_was_not_exposed_is_closed(leased):
    _, agent = leased
    with socket.create_server(("127.0.0.1", 0)) as private:
        agent.sendall(frame(OPEN, stream=2) + message({"port": private.getsockname()[1]}, stream=2))
        assert agent.recv(100) == frame(CLOSE, stream=2)
        private.setblocking(False)
        with pytest.raises(BlockingIOError):
            private.accept()


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [(b"", "closed the connection"), (b"a" * 50, "does not speak"), (wire.GREETING + wire.REFUSAL, "another client")],
)
def test_a_lease_that_is_not_granted_is_a_fault(greeting, reason):
    ours, agent = socket.socketpair()
    with agent:
        agent.sendall(greeting)
    with pytest.raises(InfrastructureFault, match=reason):
        client.lease(ours, "the sandbox", SandboxPoolSpec())
    assert ours.fileno() == -1
