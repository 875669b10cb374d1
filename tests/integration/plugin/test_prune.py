"""`prune`. kubectl is a stand-in; the files and the pod's side are real."""

import copy
import io
import os
from pathlib import Path

import pytest

from kubectl_nrl.storage.pruning import RunInventory
from nrl_api.storage import fs
from nrl_api.storage.records import RunRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer.queries import ListRuns, RunFolder
from tests.support.code_sources import fill
from tests.support.plugin.stored_runs import StandIn

PATH = "/workspace/runs/old-0123abcd"
RESUMES = {"resumeFrom": {"path": f"{PATH}/checkpoints/step-2"}}

FROM_RUN = {"model": {"fromRun": {"name": "old"}}}


def run(name, phase, spec=None, **status):
    metadata = {"namespace": "other", "name": name, "uid": "0123abcd-1"}
    return {"metadata": metadata, "spec": spec or {}, "status": {"phase": phase} | status}


@pytest.mark.parametrize(
    ("runs", "has_all_namespaces", "idle", "reason"),
    [
        ([run("old", "Succeeded")], False, 0, None),
        ([run("old", "Failed")], True, 0, None),
        ([], True, 9999, None),
        ([], True, 60, "may be in use"),
        ([], False, 9999, "cannot list"),
        *(([run("old", phase)], True, 9999, "live") for phase in (None, "Pending", "Running", "Recovering")),
        ([run("old", "Suspended", {"suspend": True})], True, 9999, "stopped"),
        ([run("old", "Succeeded", keptCluster={})], True, 9999, "kept"),
        ([run("old", "Failed"), run("successor", "Suspended", RESUMES)], True, 9999, "other/successor needs it"),
        ([run("successor", "Running", RESUMES, checkpoints=[{"step": 2}])], True, 9999, None),
        ([run("successor", "Failed", RESUMES)], True, 9999, None),
        ([run("successor", "Running", {"model": {"name": f"{PATH}/model"}}, checkpoints=[{}])], True, 9999, "needs it"),
        (
            [
                run("sft", "Succeeded", {"model": {"name": f"{PATH}/model"}}),
                run("next", "Running", FROM_RUN, sourceDirectory="/workspace/runs/sft-0123abcd", checkpoints=[{}]),
            ],
            True,
            9999,
            "other/next needs it",
        ),
        ([run("old", "Suspended")], True, 9999, "stopped"),
        ([run("old", "Succeeded"), run("next", "Pending", FROM_RUN)], True, 9999, "other/next needs it"),
        ([run("next", "Starting", FROM_RUN, sourceDirectory=PATH)], True, 9999, "other/next needs it"),
        ([run("next", "Starting", FROM_RUN, sourceDirectory="/workspace/runs/old-99999999")], True, 9999, None),
        ([run("next", "Running", FROM_RUN, sourceDirectory=PATH, checkpoints=[{"step": 0}])], True, 9999, None),
    ],
)
def test_what_stays(runs, has_all_namespaces, idle, reason):
    actual = RunInventory(runs, has_all_namespaces).reason_to_keep(
        RunFolder(name="old-0123abcd", size=1, idle_seconds=idle)
    )
    assert reason in actual if reason else actual is None


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = StandIn(tmp_path, monkeypatch)
    for name in ("gone-0123abcd", "notes"):
        fs.replace(file := Path(cluster.root, "runs", name, "logs/attempt-1.log"), bytes(2500))
        os.utime(file, (0, 0))
    return cluster


def left(cluster):
    return sorted(path.name.partition("-")[0] for path in Path(cluster.root, "runs").iterdir())


def test_only_what_is_confirmed_goes(cluster, nrl, monkeypatch):
    cluster.run("done")
    live = cluster.run("theirs", "Running", "other").path.name
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\ny\n"))
    code, out, err = nrl("prune")
    assert code == 0
    assert err.count("[y/N]") == 2
    assert left(cluster) == ["done", "notes", "theirs"]
    assert "gone-0123abcd     2.5 kB" in out
    assert "other/theirs" in out
    assert f"{live} stays: its run is live" in nrl("prune", live, "--yes")[2]
    assert "has no run directory ../runs" in nrl("prune", "../runs", "--yes")[2]
    assert nrl("prune", "--yes")[0] == 2
    cluster.set(forbidden=["--all-namespaces"])
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "a namespace that you cannot list" in nrl("prune")[1]
    assert left(cluster) == ["done", "notes", "theirs"]
    assert cluster["pod"] == []


@pytest.mark.slow
def test_a_run_learns_that_its_directory_is_gone(cluster, nrl):
    pruned = cluster.run("done").path.name
    cluster.run("kept")
    assert nrl("prune", pruned, "--yes")[0] == 0
    assert [run["metadata"].get("annotations") for run in cluster["rlrun"]] == [{"nrl.dev/pruned": "true"}, None]


def test_the_directory_of_a_replaced_run_may_go_at_once():
    successor = run("new", "Running")
    successor["metadata"]["annotations"] = {"nrl.dev/replaced": "old-0123abcd,old-11111111"}
    inventory = RunInventory([successor], True)
    assert inventory.reason_to_keep(RunFolder(name="old-0123abcd", size=1, idle_seconds=0)) is None
    assert "may be in use" in inventory.reason_to_keep(RunFolder(name="old-22222222", size=1, idle_seconds=0))


def test_a_run_that_comes_to_need_it_before_the_answer_saves_it(cluster, nrl):
    cluster.run("done")
    successor = copy.deepcopy(cluster["rlrun"][0]) | {"status": {}}
    successor["spec"]["resumeFrom"] = {"path": "/workspace/runs/gone-0123abcd"}
    cluster.set(later=[{}, {}, {"runs": [successor]}])
    assert "needs it" in nrl("prune", "gone-0123abcd", "--yes")[2]
    assert "gone" in left(cluster)


def test_without_any_run_a_stopped_one_names_the_image(cluster, nrl):
    assert "name the storage with --claim or --uri" in nrl("prune")[2]
    assert "give --claim NAME" in nrl("prune", "--claim=a", "--uri=s3://bucket")[2]
    assert nrl("prune", "--claim=old", "gone-0123abcd", "--yes")[0] == 0
    assert cluster["created"][0]["spec"]["suspend"]
    assert left(cluster) == ["notes"]
    assert cluster["rlrun"] == []
    assert cluster["pod"] == []


def test_another_claim_is_not_reached_through_a_head_that_lacks_it(cluster, nrl):
    cluster.run(phase="Running")
    cluster.head(cluster["rlrun"][0]["metadata"]["uid"])
    assert nrl("prune", "--claim=old", "--dry-run")[0] == 0
    (pod,) = cluster["created"]
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "old"}
    assert "gone" in left(cluster)


def test_another_tools_folder_is_not_listed(tmp_path):
    fill(tmp_path, {"sft-20260114/run.yaml": "", "sft-20260114/logs/a.log": "", "old-0123abcd/logs/attempt-1.log": ""})
    assert [folder.name for folder in ListRuns().execute(tmp_path).folders] == ["old-0123abcd"]


def test_a_directory_of_another_cluster_stays_unless_that_cluster_is_gone(cluster, nrl):
    cluster.run("done", clusterId="ours")
    for name, cluster_id in (("abroad-0123abcd", "theirs"), ("home-0123abcd", "ours")):
        directory = RunDirectory(Path(cluster.root, "runs", name))
        record = RunRecord(format_version=1, name=name, cluster_id=cluster_id, spec={}, versions={}, fingerprints={})
        directory.write_record(record)
        directory.take_over(1)
        for file in directory.path.rglob("*"):
            os.utime(file, (0, 0))
    assert nrl("prune", "home-0123abcd", "--yes")[0] == 0
    assert "it is of another cluster" in nrl("prune", "abroad-0123abcd", "--yes")[2]
    assert "it is of another cluster" in nrl("prune", "abroad-0123abcd", "--yes", "--gone-cluster=third")[2]
    assert left(cluster) == ["abroad", "done", "gone", "notes"]
    assert nrl("prune", "abroad-0123abcd", "--yes", "--gone-cluster=theirs")[0] == 0
    assert left(cluster) == ["done", "gone", "notes"]


@pytest.mark.parametrize("source", ["the stopped run", "kube-system", None])
def test_the_cluster_is_known_without_a_run_that_names_it_or_is_said_to_be_unknown(cluster, nrl, source):
    directory = RunDirectory(Path(cluster.root, "runs", "home-0123abcd"))
    record = RunRecord(format_version=1, name="home", cluster_id="ours", spec={}, versions={}, fingerprints={})
    directory.write_record(record)
    directory.take_over(1)
    for file in directory.path.rglob("*"):
        os.utime(file, (0, 0))
    cluster.set(
        namespace=[{"metadata": {"name": "kube-system", "namespace": "default", "uid": "ours"}}],
        forbidden=[] if source == "kube-system" else ["kube-system"],
        new_status={"clusterId": "ours"} if source == "the stopped run" else {},
    )
    _, _, err = nrl("prune", "--claim=old", "home-0123abcd", "--yes")
    assert ("home" in left(cluster)) == (source is None)
    assert ("this cluster's id is unknown" in err) == (source is None)
