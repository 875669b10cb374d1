"""The real hub client, against a stand-in for the hub on loopback."""

import pytest
from huggingface_hub import constants

from tests.support.trainer.checking import assert_lines, checked_inputs, refused

MODEL = {"name": "org/tiny"}
WEIGHTS = "model.safetensors"
BAD_TOKEN = {"X-Error-Message": "Invalid credentials in Authorization header"}


def test_the_weights_come_last_and_once(hub):
    assert "cannot import absent" in refused(model=MODEL, rewards=[{"name": "absent:f"}]).message
    checked_inputs(model=MODEL, weights=False)
    assert "config.json" in hub.downloads
    assert WEIGHTS not in hub.downloads
    first = checked_inputs(model=MODEL)
    second = checked_inputs(model=MODEL)
    ((commit, files),) = hub.repositories["models/org/tiny"].items()
    assert sorted(hub.downloads) == sorted(files)
    assert (first.fingerprints, first.model.commit) == (second.fingerprints, commit)


@pytest.mark.parametrize(
    ("refusal", "token", "words"),
    [
        (("/resolve/", 401, {"X-Error-Code": "GatedRepo"}), None, "is gated, and there is no token; accept its terms"),
        (("/resolve/", 403, {"X-Error-Code": "GatedRepo"}), "made-up", "the token's account has no access"),
        (("/resolve/", 401, {"X-Error-Code": "GatedRepo"}), "made-up", "the hub refuses the token"),
        (("/api/models", 401, BAD_TOKEN), "made-up", "the hub refuses the token"),
        (("/api/models", 403, {}), "made-up", "the token may not read org/tiny"),
        (("/api/models", 401, {}), None, "nor public on the hub; check the name, or if it is private, set HF_TOKEN"),
        (("/api/models", 404, {"X-Error-Code": "RepoNotFound"}), "made-up", "nor on the hub; check the name"),
        (("/api/models", 404, {"X-Error-Code": "RevisionNotFound"}), None, "revision: org/tiny has no revision v9"),
    ],
)
def test_a_refusal_is_explained_with_its_fix(hub, monkeypatch, refusal, token, words):
    path_part, *response = refusal
    hub.branches["models/org/tiny", "v9"] = hub.branches["models/org/tiny", "main"]
    hub.fault = lambda _, path: path_part in path and response
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    result = refused(model=MODEL | {"revision": "v9"})
    assert result.cause == "BadInput", result.message
    assert words in result.message, result.message
    assert "made-up" not in result.message, result.message


def test_an_outage_is_tried_again_unless_there_is_a_mistake_too(hub):
    hub.fault = lambda *_: (503, {})
    assert refused(model=MODEL).cause == "Storage"
    result = refused(model=MODEL, rewards=[{"name": "absent:f"}])
    assert result.cause == "BadInput"
    assert len(result.problems) == 2


def test_offline_only_the_cache_serves(hub, monkeypatch):
    checked_inputs(model=MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert checked_inputs(model=MODEL).model.commit == hub.branches["models/org/tiny", "main"]
    result = refused(model={"name": "org/other"}, data={"train": {"path": "org/rows"}})
    offline = "is neither a path here nor in the hub's cache, and HF_HUB_OFFLINE is set"
    assert_lines(result.problems, f"org/other {offline}", f"org/rows {offline}")
    assert result.cause == "BadInput"
