"""The example with all three monitors, on a tiny model."""

import os
import shutil
import subprocess

import pytest

from nrl_api.run_directory import RunDirectory
from tests.monitors.servers import WANDB_KEY, mlflow_server, tensorboard_curve, wandb_server
from tests.support import CHECKOUT, PLUGIN

pytestmark = pytest.mark.slow
TINY = (
    *("model.name=./model", "model.dtype=float32", "rollout.engine=transformers", "rewards[0].name=graders:vowels"),
    *("algorithm.groupSize=4", "data.eval[0].maxRows=2", "evaluation.everySteps=2"),
)


@pytest.mark.timeout(1800)
def test_each_monitor_has_the_run_directorys_curves_after_a_resume(project, tmp_path):
    folder, output = shutil.copytree(project, tmp_path / "project"), tmp_path / "out"
    file = shutil.copy(CHECKOUT / "examples/monitors.yaml", folder)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    environment |= {"HF_HUB_OFFLINE": "1", "WANDB_API_KEY": WANDB_KEY, "SECONDS_A_STEP": "3"}
    with mlflow_server(tmp_path) as mlflow, wandb_server() as wandb:
        for steps in (2, 4):
            settings = (*TINY, f"monitors.mlflow.url={mlflow.url}", f"monitors.wandb.url={wandb.url}")
            command = [PLUGIN, "launch", "-f", file, "--local", "--output", output, f"--set=training.steps={steps}"]
            command += [f"--set={each}" for each in settings]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr

        directory = RunDirectory(output)
        (in_mlflow,), (in_wandb,) = mlflow.runs("counting"), wandb.runs.values()
        curves = {"reward": directory.metrics(), "eval/test/pass@4": directory.evaluations()}
        assert [[row["step"] for row in rows] for rows in curves.values()] == [[1, 2, 3, 4], [0, 2, 4]]
        for name, rows in curves.items():
            expected = [(row["step"], pytest.approx(row[name])) for row in rows]
            assert tensorboard_curve(output / "tensorboard/counting", name) == expected, done.stdout
            assert mlflow.curve(in_mlflow, name.replace("@", "_at_")) == expected, done.stdout
            assert wandb.curve(in_wandb, name) == expected, done.stdout
    assert (in_wandb["project"], in_wandb["displayName"]) == ("counting", "monitors")
    heading = done.stdout.partition("\nEvaluations\n")[2].splitlines()[0]
    assert " ".join(heading.split()) == "SET METRIC STEP 0 STEP 2 STEP 4"
