"""The example with all three monitors, on a tiny model."""

import pytest

from nrl_api.storage.run_directory import RunDirectory
from tests.support.example_launching import VOWELS, copy_example, launch_output
from tests.support.monitors.servers import WANDB_KEY, mlflow_server, tensorboard_curve, wandb_server

pytestmark = pytest.mark.slow
SMALL = (*VOWELS, "algorithm.groupSize=4", "data.eval[0].maxRows=2", "evaluation.everySteps=2")


@pytest.mark.timeout(1800)
def test_each_monitor_has_the_run_directorys_curves_after_a_resume(project, tmp_path):
    file = copy_example("monitors.yaml", project, tmp_path / "project")
    output = tmp_path / "out"
    with mlflow_server(tmp_path) as mlflow, wandb_server() as wandb:
        for steps in (2, 4):
            urls = (f"monitors.mlflow.url={mlflow.url}", f"monitors.wandb.url={wandb.url}")
            log = launch_output(
                file, output, *SMALL, *urls, f"training.steps={steps}", WANDB_API_KEY=WANDB_KEY, SECONDS_A_STEP="3"
            )

        directory = RunDirectory(output)
        (in_mlflow,) = mlflow.runs("counting")
        (in_wandb,) = wandb.runs.values()
        curves = {"reward": directory.metrics(), "eval/test/pass@4": directory.evaluations()}
        assert [[row["step"] for row in rows] for rows in curves.values()] == [[1, 2, 3, 4], [0, 2, 4]]
        for name, rows in curves.items():
            expected = [(row["step"], pytest.approx(row[name])) for row in rows]
            assert tensorboard_curve(output / "tensorboard/counting", name) == expected, log
            assert mlflow.curve(in_mlflow, name.replace("@", "_at_")) == expected, log
            assert wandb.curve(in_wandb, name) == expected, log
    assert in_wandb["project"] == "counting"
    assert in_wandb["displayName"] == "monitors"
    heading = log.partition("\nEvaluations\n")[2].splitlines()[0]
    assert " ".join(heading.split()) == "SET METRIC STEP 0 STEP 2 STEP 4"
