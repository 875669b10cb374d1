"""The real hub client, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.trainer.checking import assert_lines, opened, refused

COMMIT, MODEL, WEIGHTS = "c" * 40, {"name": "org/tiny"}, "model.safetensors"
BAD_TOKEN = {"X-Error-Message": "Invalid credentials in Authorization header"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        name, headers = path.rpartition("/")[2], {"X-Repo-Commit": COMMIT}
        part, code, refusal = self.server.refusal
        if part and part in path:
            body, headers = b"{}", refusal
        elif "/resolve/" in path:
            code, body = 200, files[name]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            self.server.sent += [name] * (self.command == "GET")
        else:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            code, body = 200, json.dumps(tree if "/tree/" in path else {"id": "org/tiny", "sha": COMMIT}).encode()
        self.send_response(code)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in (project / "model").iterdir()}
        server.sent, server.refusal = [], (None, 0, {})
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_weights_come_last_and_once(hub):
    assert "cannot import absent" in refused(model=MODEL, rewards=[{"name": "absent:f"}]).message
    opened(model=MODEL, weights=False)
    assert ("config.json" in hub.sent, WEIGHTS in hub.sent) == (True, False)
    first, second = opened(model=MODEL), opened(model=MODEL)
    assert sorted(hub.sent) == sorted(hub.files)
    assert (first.fingerprints, first.model.commit) == (second.fingerprints, COMMIT)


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
def test_a_refusal_is_told_with_its_fix(hub, monkeypatch, refusal, token, words):
    hub.refusal = refusal
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    ended = refused(model=MODEL | {"revision": "v9"})
    assert (ended.cause, words in ended.message, "made-up" in ended.message) == ("BadInput", True, False), ended.message


def test_an_outage_is_tried_again_unless_there_is_a_mistake_too(hub):
    hub.refusal = ("/api/models", 503, {})
    assert refused(model=MODEL).cause == "Storage"
    ended = refused(model=MODEL, rewards=[{"name": "absent:f"}])
    assert (ended.cause, len(ended.problems)) == ("BadInput", 2)


def test_offline_only_the_cache_serves(hub, monkeypatch):
    opened(model=MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(model=MODEL).model.commit == COMMIT
    ended = refused(model={"name": "org/other"}, data={"train": {"path": "org/rows"}})
    offline = "is neither a path here nor in the hub's cache, and HF_HUB_OFFLINE is set"
    assert_lines(ended.problems, f"org/other {offline}", f"org/rows {offline}")
    assert ended.cause == "BadInput"
