"""The trainer's process on each kind of storage: it saves, is killed, and resumes bit for bit.

The stores are SeaweedFS, fake-gcs-server and Azurite. A proxy stands in for R2's rules, and a patch for gcsfuse.
"""

import os
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from e2e.cluster.shell import until
from nrl_api.causes import Cause
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import TRAINER_COMMAND, TRAINER_ENVIRONMENT, TrainingJobConfig
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import CHECKOUT, Orders, outcome, tiny_run
from tests.support.fixtures.stores import STORES
from tests.support.picky_s3 import picky_s3

pytestmark = pytest.mark.slow
STEPS = 8


@contextmanager
def trainer(project, orders, directory, attempt, **changes):
    """Gives the process and its channel, and kills it with all its workers at the end."""
    settings = {
        "rewards": [{"name": "saboteur:reward"}],
        "training": {"steps": STEPS},
        "rollout": {"weightSync": {"method": "checkpoint"}},
        "storage": None,
    }
    with tempfile.TemporaryDirectory(prefix="nrl-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        job_config = TrainingJobConfig(
            name="tiny",
            attempt=attempt,
            spec=tiny_run(folder=project, **settings | changes)["spec"],
            run_directory=str(directory.path),
            channel=scratch,
            door=scratch,
            local=True,
        )
        Path(scratch, "assignment.json").write_text(job_config.dumps())
        environment = TRAINER_ENVIRONMENT | dict(os.environ) | {"ORDERS": str(orders.folder), "HF_HUB_OFFLINE": "1"}
        environment["PYTHONPATH"] = os.pathsep.join([str(project), *filter(None, [os.environ.get("PYTHONPATH")])])
        command = [sys.executable, *TRAINER_COMMAND, f"{scratch}/assignment.json"]
        with subprocess.Popen(
            command, cwd=project, env=environment, stdin=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                yield process, Channel(Path(scratch), attempt)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def finish(project, orders, directory, attempt, **changes):
    orders.hurry()
    with trainer(project, orders, directory, attempt, **changes) as (process, channel):
        process.wait()
        return channel.summary().ended


@pytest.fixture(scope="module")
def undisturbed(project, tmp_path_factory):
    directory = RunDirectory(tmp_path_factory.mktemp("undisturbed"))
    assert finish(project, Orders(tmp_path_factory.mktemp("orders")), directory, 1).outcome == "Succeeded"
    return outcome(directory)


@pytest.mark.parametrize("storage", [*STORES, "no-folder-renames"])
def test_a_run_saves_is_killed_and_resumes_bit_for_bit(request, project, undisturbed, tmp_path, monkeypatch, storage):
    with ExitStack() as stack:
        if storage in STORES:
            server = request.getfixturevalue(storage)
            proxy = storage == "s3" and stack.enter_context(picky_s3(server, "even parts", "no checksum headers"))
            directory = RunDirectory(f"{server.uri}/{uuid.uuid4().hex}")
        else:
            monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests/support/no_folder_renames"), prepend=os.pathsep)
            proxy = None
            directory = RunDirectory(tmp_path / "run")
        orders = Orders(tmp_path / "orders")
        with trainer(project, orders, directory, 1) as (process, _):
            until("a checkpoint", lambda: process.poll() is not None or directory.checkpoints.complete(), 600)
            assert process.poll() is None
        resumed = directory.checkpoints.complete()[0]
        ended = finish(project, orders, directory, 2)

        assert ended.outcome == "Succeeded", ended.message
        assert [beginning.step for beginning in directory.record().history] == [0, resumed.step]
        assert resumed.step < STEPS
        assert outcome(directory) == undisturbed
        folders = {name.partition("/")[0] for name in fs.sizes(directory.checkpoints.path)}
        assert folders == {stored.folder.name for stored in directory.checkpoints.complete()}
        assert 2 <= len(folders) <= 3
        if proxy:
            key = "/" + str(resumed.folder / "__0_0.distcp").removeprefix("s3://")
            assert proxy.bytes_read[key] == resumed.manifest.files["__0_0.distcp"].size


def test_a_run_whose_saves_are_all_refused_ends_early_and_is_not_retried(project, tmp_path):
    directory = RunDirectory(tmp_path / "run")
    orders = Orders(tmp_path / "orders")
    with trainer(project, orders, directory, 1, training={"steps": 1000}, checkpoints={"everySteps": 2}) as running:
        process, channel = running
        until("the record", lambda: process.poll() is not None or directory.record(), 600)
        directory.checkpoints.path.write_text("a file where the folder must be")
        process.wait()
        ended = channel.summary().ended
    assert ended.cause is Cause.CANNOT_SAVE
    assert ended.cause.budget is None
    assert "all 3 saves have failed" in ended.message
    assert len(directory.metrics()) == 4
