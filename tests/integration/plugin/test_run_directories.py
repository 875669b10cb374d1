"""The verbs and the client on a run directory that has no RLRun. kubectl is a stand-in, and the files are real."""

import json
import zipfile

import pytest

import nrl as client
from nrl_api.storage import fs
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import manifest, spec, write_manifest
from tests.support.plugin.stored_runs import StandIn, export, write_checkpoint

NAME = "gone-0123abcd"


def fill(directory):
    document = spec(data={"eval": [{"path": "a"}]}, checkpoints={"best": {"metric": "eval/test/reward"}}).document()
    directory.write_record(RunRecord(format_version=1, name="gone", spec=document, versions={}, fingerprints={}))
    directory.take_over(1)
    directory.write_metrics([{"step": 1, "reward": 0.25}, {"step": 2, "reward": 0.5, "kl": 0.1}])
    directory.write_evaluations([{"step": 1, "eval/test/reward": 0.75}, {"step": 2, "eval/test/reward": 0.125}])
    for step in (1, 2):
        write_checkpoint(directory, step, {"x": b"abc"}, reward=step / 4)
        directory.checkpoints.complete()[0].add_metrics(directory.evaluations()[step - 1])
        fs.replace(directory.log(step), f"attempt {step}\n".encode())
    directory.write_samples(2, [{"prompt": "p", "completion": "c", "reward": 1}])
    export(directory, {"config.json": b"{}"})
    return directory


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = StandIn(tmp_path, monkeypatch)
    fill(RunDirectory(f"{cluster.root}/runs/{NAME}"))
    return cluster


def check_verbs(nrl, out, *reference):
    def output(verb, *flags):
        code, stdout, stderr = nrl(verb, *reference, *flags)
        assert code == 0, stderr
        return stdout

    assert output("logs", "--follow") == "attempt 1\nattempt 2\n"
    assert output("logs", "--attempt=1") == "attempt 1\n"
    assert output("samples").startswith("Step 2\n")
    assert "eval/test/reward 0.75, at step 1" in output("status")
    heading, *rows = (line.split() for line in output("checkpoints").splitlines())
    assert heading[2] == "EVAL/TEST/REWARD"
    assert [row[3:5] for row in rows] == [["0.125", "-"], ["0.75", "best"]]
    assert output("download") == f"{NAME}-model\n"
    assert (out / f"{NAME}-model/config.json").read_text() == "{}"
    with zipfile.ZipFile(output("report").strip()) as report:
        assert report.read("logs/attempt-2.log") == b"attempt 2\n"
        assert report.read("gaps.txt") == b""


def test_a_directory_on_this_machine_needs_no_cluster(nrl, cluster):
    check_verbs(nrl, cluster.out, f"{cluster.root}/runs/{NAME}")
    assert cluster["calls"] == []


@pytest.mark.slow
@pytest.mark.parametrize("reference", [NAME, f"/workspace/runs/{NAME}"])
def test_a_directory_is_reached_through_another_run_on_its_storage(nrl, cluster, reference):
    cluster.run("other")
    check_verbs(nrl, cluster.out, reference)
    assert {item["kind"] for item in cluster["created"]} == {"Pod"}
    assert cluster["pod"] == []


@pytest.mark.slow
def test_without_any_run_the_claim_must_be_named(nrl, cluster):
    assert "add --claim NAME" in nrl("logs", NAME)[2]
    assert nrl("logs", NAME, "--claim=work", "--tail=1")[1] == "attempt 2\n"
    assert "no run directory gone-99999999 in the claim work" in nrl("logs", "gone-99999999", "--claim=work")[2]
    assert cluster["rlrun"] == []
    assert cluster["pod"] == []


@pytest.mark.slow
def test_a_run_is_launched_from_a_directory(nrl, cluster):
    cluster.run("other")
    file = write_manifest(cluster.out / "run.yaml", manifest("next", data={"eval": [{"path": "org/held"}]}))
    code, _, err = nrl("launch", "-f", file, "--from", f"{NAME}@best")
    assert code == 0, err
    assert cluster["rlrun"][-1]["spec"]["resumeFrom"]["path"].endswith(f"/runs/{NAME}/checkpoints/step-1")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["runs/none"], "no run directory on this machine, nor a path under /workspace"),
        (["s3://bucket/runs/a-0123abcd", "--claim=work"], "--claim goes with"),
        ([NAME, "--claim=No Name"], "--claim: names no valid claim"),
    ],
)
def test_a_wrong_reference_gets_one_line(nrl, cluster, arguments, words):
    code, _, err = nrl("checkpoints", *arguments)
    assert code == 1
    assert words in err


def test_the_client_gives_tables(cluster):
    run = client.Client().get(f"{cluster.root}/runs/{NAME}")
    metrics = run.metrics()
    assert metrics["reward"] == [0.25, 0.5]
    assert metrics["kl"] == [None, 0.1]
    assert metrics.columns == ["step", "reward", "kl"]
    assert "0.25" in repr(metrics)
    with pytest.raises(KeyError, match="did you mean reward"):
        metrics["rewards"]
    assert run.evaluations()["eval/test/reward"] == [0.75, 0.125]
    assert [(row["step"], row["best"]) for row in run.checkpoints()] == [(2, False), (1, True)]
    assert run.status().best_evaluation.step == 1
    assert json.loads(run.download(part="metrics").read_text().splitlines()[0]) == metrics.rows[0]
    with pytest.raises(client.UserError, match="must be a step, latest or best"):
        run.download(checkpoint="last")


@pytest.mark.slow
def test_a_table_becomes_a_data_frame():
    frame = client.Table([{"step": 1}, {"step": 2, "kl": 0.5}]).to_pandas()
    assert list(frame.columns) == ["step", "kl"]
    assert frame["kl"].sum() == 0.5
