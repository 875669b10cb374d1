"""`download`, `checkpoints`, `samples` and uploads. kubectl is a stand-in; the storage and the pod's side are real."""

import hashlib
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.storage import atomic_write, frames
from kubectl_nrl.storage.client import StorageClient
from kubectl_nrl.storage.downloads import Downloader
from kubectl_nrl.verbs import download
from nrl_api.errors import UserError
from nrl_api.spec.recovery import Checkpoints
from nrl_api.storage import fs
from tests.support.common import PROGRAM
from tests.support.fixtures.stores import STORES
from tests.support.plugin.stored_runs import StandIn, attempt, contents, export, write_checkpoint

MODEL = {
    "config.json": b"{}",
    "empty": b"",
    "a b/$(x);é": b"odd",
    "model.safetensors": random.Random(0).randbytes(2 * 10**7),
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return StandIn(tmp_path, monkeypatch)


def test_a_download_outlasts_a_lost_pod_a_cut_and_a_flipped_bit(cluster, nrl):
    export(cluster.run(), MODEL)
    cluster.set(faults=["lose the pod", "cut", "garble"])
    assert nrl("download", "demo")[:2] == (0, "demo-model\n")
    assert contents("demo-model") == MODEL
    assert len(cluster["created"]) == 2
    assert cluster["pod"] == []
    assert cluster["faults"] == []
    assert cluster["sent"] < 4.7 * 10**7  # It went on where it was.
    assert "demo-model exists" in nrl("download", "demo")[2]
    assert contents("demo-model") == MODEL


def test_a_download_that_fails_leaves_nothing(cluster, nrl, monkeypatch):
    export(cluster.run(), {"a": b"one", "b": b"two"})
    cluster.set(faults=["garble"] * 9)
    monkeypatch.setattr(download, "RECONNECT_SECONDS", 0)
    assert nrl("download", "demo") == (1, "", "error: the data was damaged on its way\n")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5))
    assert "needs 6 B, and its disk has 5 B free" in nrl("download", "demo")[2]
    assert list(cluster.out.iterdir()) == []
    assert cluster["pod"] == []


def test_a_silent_connection_is_given_up(monkeypatch):
    monkeypatch.setattr(frames, "_SILENT_SECONDS", 0.1)
    with pytest.raises(KubectlError, match="silent"):
        next(frames.read_blocks(["sleep", "600"], [], 1))


def test_a_file_that_appears_meanwhile_stays(tmp_path):
    def race():
        with atomic_write.atomic_path(tmp_path / "target") as temporary:
            temporary.write_text("ours")
            (tmp_path / "target").write_text("theirs")

    with pytest.raises(UserError, match="has appeared"):
        race()
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["theirs", "ours"]


@given(st.lists(st.sampled_from(["..", ".", "/", "a", "\\", "~"]), max_size=6).map("".join))
def test_no_name_leaves_the_folder(name):
    try:
        path = atomic_write.safe_join(Path("/no/such"), name)
    except UserError:
        assert not name.isalpha()
    else:
        assert Path("/no/such") in path.resolve().parents


def test_checkpoints_are_listed_and_chosen(cluster, nrl):
    directory = cluster.run()
    for step, reward in {2: 0.9, 4: 0.5, 6: 1.0}.items():
        write_checkpoint(directory, step, {"x": bytes(2000)}, reward)
    (directory.checkpoints.folder(6) / "x").write_bytes(b"")
    _, out, err = nrl("checkpoints", "demo")
    assert [line.split()[3:6] for line in out.splitlines()[1:]] == [
        ["-", "-", "damaged"],
        ["0.5", "-", "whole"],
        ["0.9", "best", "whole"],
    ]
    assert "x has 0 bytes instead of 2000" in err
    listed = json.loads(nrl("checkpoints", "demo", "-o", "json")[1])[1]
    assert listed["path"] == str(directory.checkpoints.folder(4))
    assert listed["size"] > 2000
    assert (
        "is damaged: x has 0 bytes instead of 2000; choose step 4 or 2" in nrl("download", "demo", "--checkpoint=6")[2]
    )
    assert "no checkpoint of step 3" in nrl("download", "demo", "--checkpoint=3")[2]
    assert "no model yet" in nrl("download", "demo")[2]
    assert nrl("download", "demo", "--checkpoint=last")[0] == nrl("download", "demo", "--logs", "--metrics")[0] == 2


def test_the_checkpoint_that_is_being_downloaded_outlasts_the_runs_pruning(cluster, nrl, monkeypatch):
    directory = cluster.run()
    write_checkpoint(directory, 1, {"x": b"1"}, reward=0.25)

    def while_the_run_goes_on(_, entry, target):
        write_checkpoint(directory, 2, {"x": b"2"}, reward=0.5)
        directory.checkpoints.prune(Checkpoints(keep=1))
        target.write_bytes(Path(entry.path, "x").read_bytes())

    monkeypatch.setattr(Downloader, "checkpoint", while_the_run_goes_on)
    code, _, err = nrl("download", "demo", "--checkpoint", "latest")
    assert code == 0
    assert "This is step 1 of demo, whose reward is 0.25" in err
    assert Path("demo-step-1").read_bytes() == b"1"


def test_a_programs_checkpoint_is_copied_as_it_is(cluster, nrl):
    reported = [{"step": 5, "path": "/workspace/own/5"}, {"step": 3, "path": "/workspace/../etc"}]
    cluster.run(spec=PROGRAM, checkpoints=reported)
    fs.replace(Path(cluster.root, "own/5/policy/weights"), b"numbers")
    assert nrl("checkpoints", "demo")[1].splitlines()[1].split() == ["5", "-", "-", "-", "reported", "/workspace/own/5"]
    assert nrl("download", "demo", "--checkpoint", "latest")[1] == "demo-step-5\n"
    assert contents("demo-step-5") == {"policy/weights": b"numbers"}
    assert "reaches only what is under /workspace" in nrl("download", "demo", "--checkpoint", "3")[2]
    assert "only our trainer keeps samples" in nrl("samples", "demo")[2]


def test_samples_are_shown_as_text(cluster, nrl):
    directory = cluster.run()
    row = {"prompt": [{"role": "user", "content": "1+1?"}], "answer": "2", "reward": 1.0}
    directory.write_samples(9, [row | {"prompt": "old", "completion": ""}])
    directory.write_samples(10, [row | {"completion": "2"}, row | {"completion": "\x1b]0;x\x07\rPrompt", "reward": 0}])
    (directory.path / "samples/step-11.jsonl").write_text('{"half')
    assert nrl("samples", "demo")[1].splitlines() == [
        "Step 10",
        "",
        "Prompt",
        "  │ user: 1+1?",
        "Answer",
        "  │ 2",
        "Completion, reward 1",
        "  │ 2",
        "Completion, reward 0",
        "  │ \\x1b]0;x\\x07",
        "  │ Prompt",
    ]
    assert json.loads(nrl("samples", "demo", "--step=9", "-o", "json")[1])[0]["prompt"] == "old"
    assert "no samples of step 3; choose a --step from 9" in nrl("samples", "demo", "--step=3")[2]


@pytest.mark.parametrize(("size", "execs"), [(1000, 1), (2**21, 2)])
def test_an_upload_goes_through_the_head_that_was_taken_over(cluster, tmp_path, capsys, size, execs):
    cluster.run(podUid="earlier")
    cluster.head("earlier")
    (file := tmp_path / "code").write_bytes(bytes(size))
    for times in (1, 2):
        with StorageClient(Kubectl()) as storage:
            storage.upload(cluster["rlrun"][0], file, hashlib.sha256(bytes(size)).hexdigest(), "/workspace/code/x")
        assert ("Uploading" in capsys.readouterr().err) == (times == 1)
    assert [call.split()[0] for call in cluster["calls"]] == ["get", *["exec"] * execs, "get", "exec"]
    assert contents(Path(cluster.root, "code")) == {"x": bytes(size)}


def test_a_refusal_is_not_tried_again(cluster, nrl):
    cluster.run()
    cluster.set(forbidden=["exec"])
    assert "forbidden" in nrl("download", "demo")[2]
    assert sum(call.startswith("exec") for call in cluster["calls"]) == 1


def test_an_image_that_lacks_a_verb_is_not_tried_again(cluster, nrl, tmp_path, monkeypatch):
    cluster.run()
    for name, text in {"__init__.py": b"", "transfer.py": b"{}['ask']"}.items():
        fs.replace(tmp_path / "older/nrl_operator" / name, text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "older"))
    assert "is the operator as new as this plugin?" in nrl("download", "demo")[2]
    assert sum(call.startswith("exec") for call in cluster["calls"]) == 1


@pytest.mark.parametrize("store", ["disk", *(pytest.param(store, marks=pytest.mark.slow) for store in STORES)])
def test_every_verb_reads_each_kind_of_storage(store, request, tmp_path, monkeypatch, nrl):
    cluster = StandIn(tmp_path, monkeypatch, request.getfixturevalue(store).uri if store in STORES else None)
    directory = cluster.run(attempts=[attempt(1), attempt(2)])
    export(directory, MODEL)
    write_checkpoint(directory, 2, {"x": b"abc"}, 0.5)
    directory.write_samples(2, [{"prompt": "p", "completion": "c", "reward": 1}])
    fs.replace(directory.path / "metrics.jsonl", b'{"step": 1}\n{"st')
    logs = {"attempt-1.log": b"one\ntwo\n", "attempt-2.log": b"\xffthree\n"}
    for name, data in (logs | {"attempt-1.times": b"5.0 0\n"}).items():
        fs.replace(directory.path / "logs" / name, data)
    assert "has no evaluations so far" in nrl("download", "demo", "--evaluations")[2]
    directory.write_evaluations([{"step": 0}])
    assert "has no traces" in nrl("download", "demo", "--traces")[2]
    fs.replace(directory.traces(2) / "rank-0.json.gz", b"trace")
    for flags in ([], ["--logs"], ["--metrics"], ["--evaluations"], ["--traces"]):
        assert nrl("download", "demo", *flags)[::2] == (0, "")
    assert contents("demo-traces") == {"step-2/rank-0.json.gz": b"trace"}
    assert contents("demo-model") == MODEL
    assert contents("demo-logs") == logs
    assert Path("demo-metrics.jsonl").read_text() == '{"step": 1}\n'
    assert Path("demo-evaluations.jsonl").read_text() == '{"step": 0}\n'
    assert "0.5      best   whole" in nrl("checkpoints", "demo")[1]
    assert "│ c" in nrl("samples", "demo")[1]
    assert nrl("logs", "demo", "--tail=2")[1] == "two\n\ufffdthree\n"
    assert nrl("logs", "demo", "--since=1h")[1] == "\ufffdthree\n"
    assert "20.0 MB" in nrl("prune", directory.path.name, "--yes")[1]
    assert not any(fs.sizes(directory.path).values())  # SeaweedFS lists the emptied folder for a while.
    assert "No run directories" in nrl("prune", "--dry-run")[2]
