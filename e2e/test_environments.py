"""A real OpenEnv server in a pod of its own, which has no network and gets its packages from the run."""

import shutil
import sys

import pytest

from e2e.cluster import tools
from e2e.cluster.shell import CHECKOUT, TOOLS, WORKSPACE, run
from e2e.runs import PROJECT
from nrl_trainer.rollout.environments.venvs import LIBRARIES
from tests.support.example_launching import samples

WHEELS = f"{PROJECT}/wheels"
GRADERS = """
import time

def vowels(completions):
    time.sleep(3)  # So that the run still lasts when its server is deleted.
    return [sum(letter in "aeiou" for letter in messages[0]["content"]) / 8 for messages in completions]
"""


def provide_wheels():
    """Pods have no route to an index, so the claim stands in for one."""
    cache = TOOLS / f"wheels-{LIBRARIES['openenv']}"
    with tools.install_lock("wheels"):
        if not (cache / "complete").exists():
            run(sys.executable, "-m", "pip", "wheel", f"--wheel-dir={cache}", LIBRARIES["openenv"])
            (cache / "complete").touch()
    folder = shutil.copytree(cache, WORKSPACE / WHEELS, dirs_exist_ok=True)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_an_environment_trains_and_outlasts_the_loss_of_its_pod(new_run, tmp_path):
    provide_wheels()
    shutil.copy(CHECKOUT / "examples/environments/guessing_game.py", tmp_path)
    (tmp_path / "graders.py").write_text(GRADERS)
    index = [{"name": "PIP_NO_INDEX", "value": "1"}, {"name": "PIP_FIND_LINKS", "value": f"/workspace/{WHEELS}"}]
    game = new_run(
        "environment",
        environment={"kind": "openenv", "name": "guessing_game:app", "maxTurns": 3, "cpu": "100m"},
        data={"train": {"path": "builtin:environment", "rows": 40}},
        rewards=[{"name": "graders:vowels"}],
        training={"steps": 8},
        cluster={"episodes": {"cpu": "100m"}},
        env=index,
    )
    game.nrl("launch", "-f", game.file)
    game.wait("step 1", lambda status: status.get("progress", {}).get("step", 0) >= 1, seconds=800)

    (pod,) = (pod for pod in game.objects("pods") if pod["metadata"]["labels"].get("nrl.dev/service") == "env-1")
    assert pod["metadata"]["labels"]["nrl.dev/egress"] == "denied"
    assert not pod["spec"].get("volumes")
    game.kubectl("delete", "pod", pod["metadata"]["name"])

    status = game.wait("the end", lambda status: status.get("phase") == "Succeeded", seconds=500)
    assert len(status["attempts"]) == 1
    rows = game.directory.metrics()
    assert [row["logprobGap"] < 1e-4 and row["gradNorm"] > 0 for row in rows] == [True] * 8
    assert sum(row["replays"] for row in rows) > 0
    assert {sample["messages"][0]["content"] for sample in samples(game.directory)} == {"Guess my number from 1 to 9."}
    game.wait_until_pods_are_gone()
