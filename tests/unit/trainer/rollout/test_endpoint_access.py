"""What a key opens, what it may cost, and what a retry does. The test itself stands in for the scheduler."""

import json
import threading
import time
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import openai
import pytest

from nrl_api.errors import UserError
from nrl_trainer.rollout.workflows.endpoint import access
from nrl_trainer.rollout.workflows.endpoint.server import EndpointServer
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, RequestQueue
from tests.support.trainer.endpoint_agents import anthropic_client, openai_client

RETRY = {"x-stainless-retry-count": "1"}


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Episode:
    def __init__(self, server):
        self.server = server
        self.queue = RequestQueue(threading.Event())
        self.api_key = server.key_for(self.queue)
        self.base_url = server.url
        self.connections = []

    def send(self, text="hi", headers=None, path="/v1/chat/completions", body=None):
        connection = HTTPConnection("127.0.0.1", self.server.port, timeout=10)
        self.connections.append(connection)
        body = body or json.dumps({"messages": [{"role": "user", "content": text}]})
        connection.request("POST", path, body, {"x-api-key": self.api_key} | (headers or {}))
        return connection

    def pending(self):
        wait_until(self.queue.peek)
        return self.queue.peek()

    def answer(self, text):
        self.pending()
        self.queue.pop().set_result(ChatResponse(text, tokens=[1]))

    def settle(self):
        """Returns once the server has read what was sent before."""
        assert self.send(path="/none").getresponse().status == 404

    def abandon(self, connection):
        pending = self.pending()
        connection.close()
        wait_until(pending.response.cancelled)
        self.queue.pop()


def text_of(connection):
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]


@pytest.fixture
def episode():
    with closing(EndpointServer("model")) as server:
        episode = Episode(server)
        yield episode
        episode.queue.close()
        for connection in episode.connections:
            connection.close()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/models", "/other"])
def test_nothing_opens_without_the_key_of_an_episode_under_way(episode, path):
    assert episode.send(path=path, headers={"x-api-key": ""}).getresponse().status == 401
    episode.server.revoke_key(episode.queue)
    assert episode.send(path=path).getresponse().status == 401
    assert not episode.queue.peek()


def test_a_key_reaches_its_own_episode_alone(episode):
    other = Episode(episode.server)
    episode.connections.append(other.send("for the other"))
    assert other.pending().request.messages[0]["content"] == "for the other"
    assert not episode.queue.peek()
    other.queue.close()
    assert other.connections[0].getresponse().status == 401


@pytest.mark.parametrize(("first", "second"), [({}, RETRY), ({"Idempotency-Key": "a"}, {"Idempotency-Key": "a"})])
def test_a_retry_gets_the_answer_that_was_lost(episode, first, second):
    lost = episode.send(headers=first)
    episode.answer("one")
    assert text_of(lost) == "one"
    assert text_of(episode.send(headers=second)) == "one"
    assert not episode.queue.peek()


def test_a_retry_waits_for_a_first_try_that_is_still_pending_and_outlives_it(episode):
    first = episode.send()
    episode.pending()
    second = episode.send(headers=RETRY)
    episode.settle()
    first.close()
    episode.settle()
    episode.answer("one")
    assert text_of(second) == "one"
    assert not episode.queue.peek()


def test_the_same_request_again_is_another_sample_also_if_one_of_them_is_retried(episode):
    first = episode.send()
    episode.pending()
    second = episode.send()
    episode.settle()
    episode.abandon(first)
    episode.answer("one")
    assert text_of(second) == "one"
    retried = episode.send(headers=RETRY)
    episode.answer("two")
    assert text_of(retried) == "two"
    third = episode.send()
    episode.answer("three")
    assert text_of(third) == "three"


def test_a_body_is_bounded(episode, monkeypatch):
    monkeypatch.setattr(access, "MAX_BODY_BYTES", 1000)
    assert episode.send("a" * 1000).getresponse().status == 413
    assert episode.send(body=iter([b" " * 600] * 2)).getresponse().status == 413


@pytest.mark.parametrize(("limit", "value"), [("MAX_PENDING_REQUESTS", 1), ("MAX_PENDING_BYTES", 100)])
def test_what_is_pending_is_bounded_for_each_key(episode, monkeypatch, limit, value):
    monkeypatch.setattr(access, limit, value)
    first = episode.send("a" * 20)
    episode.pending()
    assert episode.send("b" * 20).getresponse().status == 429
    other = Episode(episode.server)
    episode.connections.append(other.send())
    other.answer("served")
    episode.answer("one")
    assert text_of(first) == "one"
    later = episode.send("c" * 20)
    episode.answer("two")
    assert text_of(later) == "two"


def test_requests_that_nobody_reads_are_bounded(episode, monkeypatch):
    monkeypatch.setattr(access, "MAX_ABANDONED_REQUESTS", 2)
    episode.abandon(episode.send("a"))
    episode.abandon(episode.send("b"))
    assert b"left 2 requests unread" in episode.send("c").getresponse().read()


def test_a_queue_keeps_no_abandoned_request_but_the_one_that_an_engine_may_have():
    queue = RequestQueue(threading.Event())
    for _ in range(3):
        queue.put(ChatRequest([])).cancel()
    awaited = queue.put(ChatRequest([]))
    assert [queue.pop(), queue.pop(), queue.peek()] == [None, awaited, None]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff", b"[" * 5000, b'{"messages": [1], "input": [1]}', b'{"messages": 1, "input": 1}']
)
def test_a_body_that_is_no_request_is_refused(episode, path, body):
    response = episode.send(path=path, body=body).getresponse()
    assert response.status == 400
    assert json.load(response)["error"]["message"]


def test_an_error_after_the_start_of_a_stream_is_an_event(episode, monkeypatch):
    monkeypatch.setattr("nrl_trainer.rollout.workflows.endpoint.server.KEEP_ALIVE_SECONDS", 0.01)
    asked = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "stream": True}

    def failed(stream):
        episode.queue.pop().set_exception(UserError("no good"))
        return list(stream)

    with openai_client(episode) as client, anthropic_client(episode) as other:
        with pytest.raises(anthropic.APIStatusError, match="no good"):
            failed(other.messages.create(**asked))
        with pytest.raises(openai.APIError, match="no good"):
            failed(client.chat.completions.create(**asked))
        last = failed(client.responses.create(model="any", input="hi", stream=True))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "no good")


@pytest.mark.slow
def test_a_real_clients_retry_after_a_time_out_leaves_one_request(episode):
    def answer_the_retry():
        wait_until(episode.pending().response.cancelled)
        episode.queue.pop()
        episode.answer("one")

    scheduler = threading.Thread(target=answer_the_retry)
    scheduler.start()
    with openai_client(episode, max_retries=1, timeout=1) as client:
        assert client.responses.create(model="any", input="hi").output_text == "one"
    scheduler.join()
    assert not episode.queue.peek()
