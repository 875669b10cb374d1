"""Code and data from a folder outside the checkout."""

import re
import shutil
import time

import pytest

from e2e.cluster.control_plane import ADDRESS
from e2e.cluster.object_store import forward_to_cluster
from e2e.cluster.shell import WORKSPACE
from e2e.runs import PROJECT
from tests.support.code_sources import commit, git_server, wheel
from tests.support.common import CHECKOUT, REWARDS, write_rows

GRADERS = """
import time
from pathlib import Path

def score(completions, **_):
    from helpers.marks import MARK
    time.sleep(1)
    return [MARK + float(Path("bonus.txt").read_text())] * len(completions)
"""


@pytest.mark.slow
def test_edits_after_the_launch_change_neither_a_waiting_run_nor_a_resumed_one(new_run, tmp_path, tmp_path_factory):
    data = tmp_path_factory.mktemp("elsewhere") / "rows.jsonl"
    (tmp_path / "helpers").mkdir()

    def write(number):
        (tmp_path / "graders.py").write_text(GRADERS)
        (tmp_path / "helpers/marks.py").write_text(f"MARK = {number}")
        (tmp_path / "bonus.txt").write_text(f"{number}0")
        write_rows(data, [{"question": f"{number}+{addend}?", "padding": "x" * 10**5} for addend in range(200)])

    write(1)
    (tmp_path / ".env").write_text("KEY=secret")
    changes = {
        "rewards": [{"name": "graders:score"}],
        "data": {"train": {"path": str(data)}},
        "training": {"steps": 20},
    }
    run = new_run("frozen-code", suspend=True, **changes)
    notes = run.start_nrl("launch", "-f", run.file).communicate()[1]
    assert "left out .env" in notes, notes
    assert "Uploading" in notes, notes
    identical_run = new_run("twin", suspend=True, **changes)
    identical_run.file.unlink()
    assert "Uploading" not in run.start_nrl("launch", "-f", run.file, "--name", identical_run.name).communicate()[1]
    assert identical_run.status["phase"] == "Suspended"

    write(2)
    run.nrl("resume", run.name)
    run.wait_for_step(2)
    run.nrl("stop", run.name)
    write(3)
    run.nrl("resume", run.name, "--follow")
    assert [row["reward"] for row in run.directory.metrics()] == [11] * 20
    assert (run.directory.path / "samples/step-20.jsonl").read_text().startswith('{"prompt": "1+')
    digest = run.directory.record().spec["code"]["snapshot"]
    assert (WORKSPACE / "code" / f"{digest}.tar.gz").exists()


@pytest.mark.slow
def test_git_packages_and_a_fork_reach_our_trainer_and_the_next_run_goes_on_in_its_pods(new_chaos_run, tmp_path):
    wheel(WORKSPACE / PROJECT / "index", "extra", "1.0", "NAME = 'packaged'")
    fork = shutil.copytree(CHECKOUT / "trainer/nrl_trainer", tmp_path / "nrl_trainer")
    for part in ("backends/fsdp/backend.py", "engines/transformers_engine.py"):
        with (fork / part).open("a") as file:
            file.write(f"import extra\nprint('forked {part}', extra.NAME)\n")
    pinned = commit(tmp_path / "served/repo", {"app/graders.py": f"import extra\n{REWARDS}"})
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"/workspace/{PROJECT}/index", "SECONDS_A_STEP": "1"}
    with git_server(tmp_path / "served", "me:token") as port, forward_to_cluster(tmp_path, port):
        source = {"url": f"http://{ADDRESS}:{port}/repo", "subPath": "app", "secretName": "test-git"}
        run = new_chaos_run(
            "git",
            code={"git": source, "packages": ["extra"], "libraries": ["nrl_trainer"]},
            rewards=[{"name": "graders:vowels"}],
            env=[{"name": name, "value": value} for name, value in variables.items()],
            cluster={"rollout": {"cpu": "100m"}},
        )
        run.kubectl("delete", "secret/test-git", "--ignore-not-found")
        run.kubectl(
            "create", "secret", "generic", "test-git", "--from-literal=username=me", "--from-literal=password=token"
        )
        started = time.monotonic()
        run.nrl("launch", "-f", run.file)
        assert run.wait_for_step(1)["commit"] == pinned
        cold_seconds = time.monotonic() - started
        log = run.directory.log(1).read_text()
        assert re.search(r"TrainWorker pid.*forked backends/fsdp/backend.py packaged", log), log
        assert re.search(r"EngineWorker pid.*forked engines/transformers_engine.py packaged", log), log

        run.destroy(run.pod("rollout"))
        run.wait_for_log("has joined", times=2)
        newer = commit(tmp_path / "served/repo", {"app/graders.py": REWARDS})
        assert run.status["commit"] == pinned
        old_directory = run.directory
        pods = set(run.pods())
        started = time.monotonic()
        run.nrl("launch", "-f", run.file, "--replace", "--from", run.name)
        last = old_directory.checkpoints.complete()[0].step
        status = run.wait_for_step(last + 1)
        warm_seconds = time.monotonic() - started
        print(f"To the first step: {cold_seconds:.0f} s cold, and {warm_seconds:.0f} s in place of a live run")
    assert status["commit"] == newer
    assert set(run.pods()) == pods
    assert last == old_directory.metrics()[-1]["step"]
    assert run.directory.metrics()[:last] == old_directory.metrics()
    run.kubectl("delete", "secret/test-git")
