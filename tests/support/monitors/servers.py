"""Where the monitors' data goes in tests, all on loopback, and how it is read back."""

import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from e2e.cluster.shell import until

WANDB_KEY = "0123456789abcdef" * 2 + "01234567"


def tensorboard_reader(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()


def tensorboard_curve(folder, name):
    return [(event.step, event.value) for event in tensorboard_reader(folder).Scalars(name)]


class MLflowServer:
    """Its real server, read through its REST interface."""

    def __init__(self, url):
        self.url = url

    def _request(self, path, body=None):
        request = urllib.request.Request(f"{self.url}/api/2.0/mlflow/{path}", body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)

    def answers(self):
        with suppress(OSError):
            return self._request("experiments/get?experiment_id=0")

    def runs(self, project):
        experiment = self._request(f"experiments/get-by-name?experiment_name={project}")["experiment"]["experiment_id"]
        return self._request("runs/search", {"experiment_ids": [experiment]}).get("runs", [])

    def curve(self, run, name):
        history = self._request(
            f"metrics/get-history?run_id={run['info']['run_id']}&metric_key={name}&max_results=25000"
        )
        ordered = sorted(history.get("metrics", []), key=lambda metric: (int(metric["step"]), int(metric["timestamp"])))
        return [(int(metric["step"]), metric["value"]) for metric in ordered]


@contextmanager
def mlflow_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder / "artifacts"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    command = [sys.executable, "-m", "flask", "--app=mlflow.server:app", "run", "--host=127.0.0.1", f"--port={port}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=os.environ | settings, stdout=log, stderr=log) as process,
    ):
        try:
            server = MLflowServer(f"http://127.0.0.1:{port}")
            until("MLflow's server", lambda: process.poll() is not None or server.answers(), 300)
            assert process.poll() is None, (folder / "log").read_text()
            yield server
        finally:
            process.kill()


class FakeWandbServer(ThreadingHTTPServer):
    """A stand-in that keeps what W&B's real client sends, and gives it back when a run resumes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WandbHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.requests = []
        self.down = False

    def curve(self, run, name):
        return [(row["step"], row[name]) for _, row in sorted(run["history"].items()) if name in row]

    def graphql(self, query, variables):
        project = {"id": "p", "name": variables.get("project"), "entity": {"id": "e", "name": "team"}}
        if "RunResumeStatus" in query:
            if not (run := self.runs.get(variables["name"])):
                return {"model": project | {"bucket": None}}
            tail = [json.dumps(row) for _, row in sorted(run["history"].items())[-1:]]
            counts = {"logLineCount": 0, "eventsLineCount": 0, "historyLineCount": len(run["history"])}
            texts = {"summaryMetrics": run["summary"], "historyTail": json.dumps(tail), "eventsTail": "[]"}
            named = {"id": run["name"], "name": run["name"], "config": run["config"], "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": counts | texts | named}}
        if "upsertBucket" in query:
            run = self.runs.setdefault(variables.get("name") or variables["id"], {"history": {}, "summary": "{}"})
            run.update({key: value for key, value in variables.items() if value is not None})
            named = {"id": run["name"], "name": run["name"], "displayName": run.get("displayName")}
            return {"upsertBucket": {"bucket": named | {"project": project | {"name": run["project"]}}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "v", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    def stream(self, run, sent):
        files = sent.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run["history"] |= dict(enumerate(map(json.loads, history["content"]), history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run["summary"] = summary["content"][-1]
        run["exitcode"] = sent.get("exitcode")


class _WandbHandler(BaseHTTPRequestHandler):
    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = {}
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if self.server.down:
            return self.send_error(503)
        self.server.requests.append((self.path, body))
        if self.path == "/graphql" and body:
            request = json.loads(body)
            response = {"data": self.server.graphql(request["query"], request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.server.runs[self.path.split("/")[-2]], json.loads(body))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        return self.wfile.write(json.dumps(response).encode())

    do_GET = do_POST = do_PUT = _answer

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    with FakeWandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
