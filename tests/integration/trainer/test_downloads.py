"""A download that makes progress ends no attempt. The hub is a slow stand-in on loopback."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import EVENT, AttemptSummary, DownloadProgress, ProgressUpdate
from nrl_api.protocol.job_config import TRAINER_ENVIRONMENT, TrainingJobConfig
from nrl_api.spec.data import DataSet
from nrl_api.status import Progress
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.data.readers import sources
from nrl_trainer.hub import download_progress
from nrl_trainer.hub.client import HubClient
from nrl_trainer.hub.download_progress import DownloadReporter
from nrl_trainer.preflight import start_deadline
from tests.support.common import spec, tiny_model
from tests.support.trainer import mock_hub

# A local run shares one cache, so this has it behave as a run with `storage.uri` does on a cluster.
AS_ON_A_CLUSTER = """
import runpy
from nrl_trainer.hub import download_progress
download_progress.pods_fetch_models = lambda _: True
runpy.run_module("nrl_trainer", run_name="__main__")
"""
ASKING = """
def reward(completions, auxiliary_models):
    return [len(answer) for answer in auxiliary_models["judge"].ask(["1+1?"] * len(completions))]
"""


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(download_progress, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(download_progress, "_EVENT_SECONDS", 0)
    monkeypatch.setattr(start_deadline, "_POLL_SECONDS", 0.02)


@pytest.fixture
def folder():
    """Its path is short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def test_a_data_set_reports_its_bytes_as_they_arrive(hub, quickly, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 2**20)
    hub.push("datasets/org/long", {"train.jsonl": (b'{"question": "' + b"a" * 2**16 + b'"}\n') * 80})
    hub.pause = lambda _: 0.2
    reports = []
    sources.read(DataSet(path="org/long"), "train", None, None, HubClient(None, lambda *report: reports.append(report)))
    sizes = [size for name, size in reports if name == "org/long"]
    assert len(sizes) >= 3
    assert sizes == sorted(set(sizes))
    assert sizes[0] < 2**22 < sizes[-1]


def test_a_download_that_hangs_is_no_progress(tmp_path, quickly):
    (tmp_path / "weights.incomplete").write_bytes(b"a" * 10_000)
    reports = []
    with download_progress.watching(tmp_path, reports.append):
        time.sleep(0.2)
    assert reports == []


def test_a_download_during_training_leaves_the_message_to_the_steps(tmp_path):
    channel = Channel(tmp_path, 1)
    DownloadReporter(channel)("org/tiny", 3 * 2**29)
    before = channel.summary()
    assert before.message == "Downloading org/tiny: 1.5 GiB so far"
    channel.send(ProgressUpdate(progress=Progress(step=3)))
    DownloadReporter(channel)("org/tiny", 2**31)
    assert channel.summary().message == "Training: 3 steps done"
    assert channel.summary().downloaded_at > before.downloaded_at


def test_a_preflight_runs_out_of_time_only_once_the_bytes_stop(tmp_path, quickly):
    channel = Channel(tmp_path, 1)
    results = []
    ended = threading.Event()
    start_deadline.enforce(1, channel, lambda result: (results.append(result), ended.set()))
    for mebibytes in range(1, 16):
        DownloadReporter(channel)("org/tiny", mebibytes * 2**20)
        assert not ended.wait(0.1)
    assert ended.wait(10)
    assert results[0].cause == "StartTimeout"
    assert results[0].message.endswith("(1 s): Downloading org/tiny: 15 MiB so far")


def run_trainer(folder, hub, run, program=("-m", "nrl_trainer"), **fields):
    """Returns the attempt's channel."""
    folders = {name: str(folder / name) for name in ("run_directory", "channel", "door")}
    for name in folders:
        (folder / name).mkdir()
    job_config = TrainingJobConfig(name="demo", attempt=1, spec=run, **folders, **fields)
    (folder / "assignment.json").write_text(job_config.dumps())
    environment = os.environ | TRAINER_ENVIRONMENT | hub.environment(folder / "cache")
    command = [sys.executable, *program, folder / "assignment.json"]
    # A local trainer ends its process group when its launcher closes the pipe.
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True) as process:
        process.wait(600)
    return Channel(folder / "channel", 1)


def test_a_preflight_that_hangs_leaves_a_verdict(tmp_path):
    (tmp_path / "hanging.py").write_text("import time\ntime.sleep(60)\n")
    changes = {
        "rewards": [{"name": "hanging:reward"}],
        "code": {"path": str(tmp_path)},
        "deadlines": {"startSeconds": 2},
    }
    with mock_hub.serving() as hub:
        channel = run_trainer(tmp_path, hub, spec(**changes), purpose="preflight", uid="u1")
    assert AttemptSummary.model_validate_json(channel.result_file.read_bytes()).ended.cause == "StartTimeout"


@pytest.mark.slow
def test_workers_download_the_weights_and_the_driver_reports_it(folder):
    (folder / "asking.py").write_text(ASKING)
    run = spec(
        model={"name": "org/tiny"},
        data={"train": {"path": "org/sums"}},
        code={"path": str(folder)},
        rewards=[{"name": "asking:reward"}],
        auxiliaryModels=[{"name": "judge", "model": "org/judge", "engine": "transformers", "maxNewTokens": 2}],
        rollout={"engine": "transformers", "maxNewTokens": 2},
        training={"steps": 1, "batchSize": 1},
    )
    with mock_hub.serving() as hub:
        model = tiny_model(folder / "model", intermediate_size=11_000)
        commits = {f"models/org/{name}": hub.push_folder(f"models/org/{name}", model) for name in ("tiny", "judge")}
        commits["datasets/org/sums"] = hub.push_rows("org/sums", 4)
        hub.pause = lambda name: 0.5 * name.endswith(".safetensors")
        channel = run_trainer(folder, hub, run, ("-c", AS_ON_A_CLUSTER), local=True)
    assert channel.summary().ended.outcome == "Succeeded"
    events = [EVENT.validate_json(line) for line in channel.events_file.read_bytes().splitlines()]
    loading = next(index for index, event in enumerate(events) if "Loading the model" in getattr(event, "message", ""))
    reported = {event.message.partition(":")[0] for event in events[loading:] if isinstance(event, DownloadProgress)}
    assert reported == {"Downloading org/tiny", "Downloading org/judge"}
    directory = RunDirectory(folder / "run_directory")
    assert directory.record().hub_commits == commits
    assert directory.checkpoints.complete()[0].manifest.hub_commits == commits
