"""A hub that is overloaded is never the user's mistake. The hub is a stand-in on loopback."""

from itertools import count
from pathlib import Path

import pytest

from nrl_api.errors import UserError
from nrl_api.spec.data import DataSet
from nrl_api.spec.training import Model
from nrl_trainer import failures
from nrl_trainer.data.readers import sources
from nrl_trainer.hub import remote_weights
from nrl_trainer.hub.client import HubClient
from nrl_trainer.models import pretrained
from tests.support.trainer.checking import refused

TINY = Model(name="org/tiny")


def read_rows():
    return sources.read(DataSet(path="org/sums"), "train", None, None).fingerprint


def download_model():
    return sorted(file.name for file in Path(pretrained.fetch(TINY, weights=True)).iterdir())


def read_headers():
    folder = Path(pretrained.fetch(TINY, weights=False))
    return remote_weights.undownloaded_files(TINY, HubClient(), folder)["model.safetensors"].shapes()


@pytest.fixture
def on_a_new_pod(hub, tmp_path, monkeypatch):
    """Gives a function that returns what a call gives with empty caches, or else the cause with which it fails."""
    hub.push_rows("org/sums", 5)
    numbers = count()

    def outcome(call):
        hub.use_here(tmp_path / f"cache-{next(numbers)}", monkeypatch)
        try:
            return call()
        except UserError as error:
            return failures.describe(error).cause

    return outcome


@pytest.mark.integration
@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("call", [read_rows, download_model, read_headers])
def test_whichever_request_keeps_failing_the_result_is_right_or_the_attempt_is_retried(hub, on_a_new_pod, call, status):
    expected = on_a_new_pod(call)
    outcomes = {}
    for request in dict.fromkeys(hub.requests):
        hub.fault = lambda *incoming, failing=request: incoming == failing and (status, {})
        outcomes[request] = on_a_new_pod(call)
    assert "Storage" in outcomes.values()
    assert {request: outcome for request, outcome in outcomes.items() if outcome not in (expected, "Storage")} == {}


@pytest.mark.parametrize("call", [read_rows, download_model, read_headers])
def test_a_short_outage_costs_no_attempt(hub, on_a_new_pod, call):
    expected = on_a_new_pod(call)
    for request in dict.fromkeys(hub.requests):
        responses = iter([(429, {})])
        hub.fault = lambda *incoming, failing=request, left=responses: incoming == failing and next(left, None)
        assert on_a_new_pod(call) == expected, request


def test_a_transfer_that_breaks_off_is_no_mistake(on_a_new_pod, monkeypatch):
    """The stand-in does not speak Xet, so this one raises in the place of Xet's client."""

    def xet_get(*_, **__):
        raise RuntimeError("CAS service error: HTTP status server error (503 Service Unavailable)")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", xet_get)
    assert on_a_new_pod(download_model) == "Storage"
    assert on_a_new_pod(read_rows) == "Storage"


def test_an_outage_of_everything_is_one_storage_failure(hub):
    hub.fault = lambda *_: (429, {})
    result = refused(
        model={"name": "org/tiny"},
        algorithm={"name": "ppo", "critic": {"model": "org/critic"}},
        data={"train": {"path": "org/sums"}},
        auxiliaryModels=[{"name": "judge", "model": "org/judge", "engine": "transformers"}],
        rewards=[{"name": "judge", "prompt": "{reply}"}],
    )
    assert result.cause == "Storage"
    assert [problem.endswith("the hub answered with status 429") for problem in result.problems] == [True] * 4


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"path": "org/absent"}, "neither a path here nor public"),
        ({"path": "org/sums", "split": "dev"}, "Unknown split"),
    ],
)
def test_a_mistake_is_still_one(hub, source, words):
    hub.push_rows("org/sums", 5)
    result = refused(model={"name": "org/tiny"}, data={"train": source})
    assert result.cause == "BadInput"
    assert words in result.message
