"""A stand-in for the Hugging Face hub on loopback, with commits, branches, range requests and faults."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

_API = re.compile(
    r"/api/((?:models|datasets)/[^/]+/[^/]+)(?:/(revision|tree|paths-info|preupload|commit)/([^/]+)(?:/(.*))?)?"
)
_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    """The server. A test pushes repositories to it, and may set `fault`, `takes_ranges` and `pause`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # By kind and name; each has the files of its commits.
        self.branches = {}
        self.private = set()  # Of repositories.
        self.write_token = "hf_write"  # The only one that may create or commit.
        self.requests = []  # The method and the path of each.
        self.downloads = []  # The name of each file that was requested without a range.
        self.bytes_sent = 0
        self.fault = lambda method, path: None  # May return a status and headers to respond with.
        self.takes_ranges = True
        self.pause = lambda name: 0  # The seconds before each MiB of a file.

    def push(self, repository, files, branch="main"):
        """Adds a commit to a repository such as `models/org/tiny`, and returns it."""
        commits = self.repositories.setdefault(repository, {})
        commit = hashlib.sha1(f"{repository}{len(commits)}".encode()).hexdigest()
        commits[commit] = files
        self.branches[repository, branch] = commit
        return commit

    def files_of(self, repository):
        return self.repositories[repository][self.branches[repository, "main"]]

    def push_folder(self, repository, folder, branch="main"):
        return self.push(repository, {file.name: file.read_bytes() for file in folder.iterdir()}, branch)

    def push_rows(self, name, count, branch="main"):
        """Pushes a data set of sums, in two files."""
        lines = [
            json.dumps({"question": f"{number}+{number}?", "answer": str(2 * number)}).encode() + b"\n"
            for number in range(count)
        ]
        card = b"---\nconfigs:\n- config_name: default\n  data_files: part-*.jsonl\n---\n"
        files = {"README.md": card, "part-1.jsonl": b"".join(lines[:2]), "part-2.jsonl": b"".join(lines[2:])}
        return self.push(f"datasets/{name}", files, branch)

    def use_here(self, home, monkeypatch):
        """Points this process's clients at this hub, with empty caches in `home`, as a new pod has them."""
        from datasets import config
        from huggingface_hub import HfFileSystem, constants, hf_api
        from huggingface_hub.utils import _http

        from nrl_trainer.hub import client

        settings = {
            "ENDPOINT": self.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "no-token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {"HF_ENDPOINT": self.address, "HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": home}.items():
            monkeypatch.setattr(config, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", self.address)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None, time=time.time))
        monkeypatch.setattr(client, "_RETRY_WAITS", (0, 0))
        HfFileSystem.clear_instance_cache()

    def environment(self, home):
        """Returns the variables for a process that is to use this hub, with its caches in `home`."""
        return {
            "HF_ENDPOINT": self.address,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }


@contextmanager
def serving():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        form = parse_qs(body)
        self.server.requests.append((self.command, path))
        if fault := self.server.fault(self.command, path):
            return self._respond(*fault)
        api = _API.fullmatch(path)
        file = _FILE.fullmatch(path)
        if path == "/api/repos/create" or (api and api[2] in ("preupload", "commit")):
            return self._write(api, body)
        if not (api or file):
            return self._respond(404, {})
        repository, revision = (api[1], api[3] or "main") if api else file.group(1, 2)
        if file and not repository.startswith("datasets/"):
            repository = f"models/{repository}"
        if repository not in self.server.repositories:
            return self._respond(404, {"X-Error-Code": "RepoNotFound"})
        commit = self.server.branches.get((repository, revision), revision)
        if (files := self.server.repositories[repository].get(commit)) is None:
            return self._respond(404, {"X-Error-Code": "RevisionNotFound"})
        if file:
            return self._send_file(file[3], files, commit)
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        if api[2] == "tree" and api[4]:  # Its repositories have no folders.
            return self._respond(404, {"X-Error-Code": "EntryNotFound"})
        bodies = {
            "tree": entries,
            "paths-info": [entry for entry in entries if entry["path"] in form.get("paths", ())],
        }
        information = {"id": repository.partition("/")[2], "sha": commit, "private": repository in self.server.private}
        return self._respond(200, {}, json.dumps(bodies.get(api[2], information)).encode())

    do_HEAD = do_POST = do_GET

    def _write(self, api, body):
        """Creates a repository, or takes a commit. It asks for every file within the commit, and has no LFS."""
        hub = self.server
        if self.headers.get("Authorization") != f"Bearer {hub.write_token}":
            return self._respond(403, {})
        if not api:
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            exists = f"models/{name}" in hub.repositories
            if not exists:
                hub.push(f"models/{name}", {".gitattributes": b""})
                if request.get("private") or request.get("visibility") == "private":
                    hub.private.add(f"models/{name}")
            return self._respond(409 if exists else 200, {}, json.dumps({"url": f"{hub.address}/{name}"}).encode())
        if api[2] == "preupload":
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self._respond(200, {}, json.dumps({"files": files}).encode())
        files = dict(hub.files_of(api[1]))
        for operation in map(json.loads, body.splitlines()):
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        commit = hub.push(api[1], files)
        url = f"{hub.address}/{api[1].removeprefix('models/')}/commit/{commit}"
        return self._respond(200, {}, json.dumps({"commitUrl": url, "commitOid": commit}).encode())

    def _send_file(self, name, files, commit):
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return self._respond(404, headers | {"X-Error-Code": "EntryNotFound"})
        data = files[name]
        headers["ETag"] = hashlib.sha1(data).hexdigest()
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not byte_range and self.command == "GET":
            self.server.downloads.append(name)
        if not (byte_range and self.server.takes_ranges):
            return self._respond(200, headers, data, self.server.pause(name))
        start = int(byte_range[1])
        last = min(int(byte_range[2] or len(data)), len(data) - 1)
        return self._respond(
            206, headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"}, data[start : last + 1]
        )

    def _respond(self, status, headers, body=b"{}", pause=0):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            for start in range(0, len(body) if self.command != "HEAD" else 0, 2**20):
                time.sleep(pause)
                self.server.bytes_sent += self.wfile.write(body[start : start + 2**20])

    def log_message(self, *_):
        pass
