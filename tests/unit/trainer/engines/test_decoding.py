"""Engines decode the completions of single turns, so that the driver need not."""

import pickle
from unittest.mock import Mock

from nrl_trainer.actors import engine_worker
from nrl_trainer.data.chat.completion_text import CompletionDecoder
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.single_turn import SingleTurnSampler
from nrl_trainer.samples import Completion, Request
from tests.support.common import tiny_tokenizer


class EchoEngine:
    def __init__(self):
        self._requests = {}

    def add_requests(self, requests):
        self._requests |= requests

    def step(self):
        requests, self._requests = self._requests, {}
        return {key: Completion(request.prompt, []) for key, request in requests.items()}


def test_an_engine_decodes_only_the_batches_that_ask_for_it(monkeypatch):
    tokenizer = tiny_tokenizer()
    monkeypatch.setattr(engine_worker, "_make_engine", lambda *_: EchoEngine())
    monkeypatch.setattr(engine_worker.worker_checks, "check_devices", Mock())
    worker = engine_worker.EngineWorker()
    decoder = CompletionDecoder(tokenizer, [tokenizer.eos_token_id], "so ")
    worker.start(Mock(gpu=True, rollout=Mock(tensor_parallel=1)), [], 1, pickle.dumps(decoder))
    tokens = [*tokenizer.encode("it is 7", add_special_tokens=False), tokenizer.eos_token_id]
    texts = {}
    for client, wants_text in (("driver", True), ("episode worker", False)):
        report = worker.exchange({0: [Request(tokens, seed=0, wants_text=wants_text)]}, 10, client)
        texts[client] = report.finished_batches[0][0].text
    assert texts == {"driver": "so it is 7", "episode worker": None}


def test_the_sampler_takes_the_engines_text_and_sends_none_to_the_ranks():
    router = Mock(take=lambda _: [[Completion([5], [-1.0], text="the engine's")]])
    sampler = SingleTurnSampler(router, tiny_tokenizer(), None, stop_tokens=())
    request = RolloutRequest([Prompt("row", "q", [5], {})], 1, seed=())
    sampler.submit(request)
    (episode,) = sampler.poll(request).groups[0].episodes
    assert router.submit.call_args.args[0][0][0].wants_text
    assert episode.text == "the engine's"
    assert episode.samples[0].completion.text is None
