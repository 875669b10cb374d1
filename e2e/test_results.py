"""What a user takes from a run, while it trains and once its pods are gone."""

import json
import os
import zipfile

import pytest

from e2e.cluster.shell import until


@pytest.mark.slow
def test_results_while_it_trains_and_afterwards(new_chaos_run, tmp_path):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    secret = {"name": "GRADER_KEY", "value": "hunter2-hunter2"}
    run = new_chaos_run("results", training={"steps": 40}, cluster={"trainer": {"replicas": 2}})
    run.nrl("launch", "-f", run.file, "--set", f"env[1]={json.dumps(secret)}")
    run.wait_for_training(steps=6)
    directory = run.directory
    name = run.directory.path.name

    def report(file):
        run.nrl("report", run.name, "-o", tmp_path / file)
        with zipfile.ZipFile(tmp_path / file) as archive:
            files = {name: archive.read(name).decode() for name in archive.namelist()}
        assert [name for name, text in files.items() if secret["value"] in text] == []
        return files

    files = report("live.zip")
    assert all(secret["name"] in files[name] for name in ("rlrun.yaml", "pods.yaml", "raycluster.yaml"))
    assert files["gaps.txt"] == ""
    assert "Scheduled" in files["events.yaml"]
    assert "no model yet" in run.nrl("download", run.name, "-o", tmp_path / "early", code=1)
    assert "its run is live" in run.nrl("prune", "--claim=nrl-workspace", name, "--yes", code=1)
    run.nrl("stop", run.name)
    assert "its run is stopped" in run.nrl("prune", "--claim=nrl-workspace", name, "--yes", code=1)
    run.nrl("resume", run.name)
    follower = run.start_nrl("logs", run.name, "--follow", "--role=head")
    run.finish()

    log = run.full_log().splitlines()
    assert follower.communicate(timeout=120)[0].splitlines() == run.nrl("logs", run.name, "--role=head").splitlines()
    assert run.nrl("logs", run.name, "--tail=3").splitlines() == log[-3:]
    assert run.nrl("logs", run.name, "--since=1h").splitlines() == log
    second = run.nrl("logs", run.name, "--attempt=2")
    assert "Step 1/40" not in second
    assert "Step 40/40" in second
    until("the last line to age", lambda: not run.nrl("logs", run.name, "--since=1s"), 60)

    assert "Reward, up to step 40" in run.nrl("status", run.name)
    assert run.nrl("samples", run.name).startswith("Step 40\n\nPrompt\n")
    listed = json.loads(run.nrl("checkpoints", run.name, "-o", "json"))
    assert [(checkpoint["step"], checkpoint["state"]) for checkpoint in listed] == [
        (checkpoint.step, "whole") for checkpoint in directory.checkpoints.complete()
    ]
    for target, flags in {"model": [], "last": ["--checkpoint=latest"], "metrics": ["--metrics"]}.items():
        run.nrl("download", run.name, *flags, "-o", tmp_path / target)
    exported, converted = (load_file(tmp_path / folder / "model.safetensors") for folder in ("model", "last"))
    assert exported.keys() == converted.keys()
    assert all(weight.equal(converted[key]) for key, weight in exported.items())
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path / "last", output_loading_info=True)[1].values())
    assert (tmp_path / "metrics").read_bytes() == (directory.path / "metrics.jsonl").read_bytes()
    assert "Step 40/40" in report("ended.zip")["logs/attempt-2.log"]

    run.nrl("delete", run.name)
    assert "may be in use" in run.nrl("prune", "--claim=nrl-workspace", name, "--yes", code=1)
    for file in directory.path.rglob("*"):
        os.utime(file, (0, 0))
    assert f"Deleted {name}" in run.nrl("prune", "--claim=nrl-workspace", name, "--yes")
    assert not directory.path.exists()
    assert "prune-" not in run.kubectl("get", "rlruns", "--output=name")
    until(
        "the readers to go", lambda: not run.kubectl("get", "pods", "--selector=nrl.dev/role=reader", "--output=name")
    )
