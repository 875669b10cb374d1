"""The examples that generate, learn and keep completions in PostgreSQL, on a tiny model."""

import shutil
from contextlib import contextmanager

import pandas as pd
import pytest

from e2e.cluster.shell import until
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import CHECKOUT
from tests.support.example_launching import VOWELS, start
from tests.support.postgres import postgres_server

pytestmark = pytest.mark.slow
SHARED = "buffer.path=experience"


@pytest.fixture(scope="module")
def folder(project, tmp_path_factory):
    return shutil.copytree(project, tmp_path_factory.mktemp("buffers") / "project")


@contextmanager
def running(folder, example, *settings, **variables):
    """Gives the process and the file of its output, and then waits for its success."""
    file = shutil.copy(CHECKOUT / "examples" / f"{example}.yaml", folder)
    output = folder / f"{example}.out"
    with output.open("w") as stream:
        arguments = ("launch", "--local", "--output", folder / example)
        settings = ("training.steps=2", *settings)
        process = start(file, *arguments, settings=settings, output=stream, **variables)
    try:
        yield process, output
        assert process.wait() == 0, output.read_text()
    finally:
        process.kill()
        process.wait()


def launch(folder, example, *settings, **variables):
    with running(folder, example, *settings, **variables):
        return RunDirectory(folder / example)


@pytest.fixture(scope="module")
def separate_runs(folder):
    """The run that learns starts first, and takes a step more than is generated."""
    with running(folder, "learn", SHARED, "training.steps=3") as (learner, output):
        until("it to wait", lambda: learner.poll() is not None or "Waiting for the buffer" in output.read_text(), 600)
        assert learner.poll() is None, output.read_text()
        generated = launch(folder, "generate", SHARED, *VOWELS)
    return generated, RunDirectory(folder / "learn")


@pytest.fixture(scope="module")
def ordinary(folder):
    with postgres_server() as server:
        directory = launch(folder, "postgres", *VOWELS, DATABASE_URL=server.url("postgres"))
        query = "SELECT step, text, reward FROM nrl_episodes WHERE buffer = 'counting' ORDER BY position, episode"
        return directory, pd.DataFrame(server.execute(query), columns=["step", "text", "reward"]), server.password


def test_generate_only_fills_the_buffer(folder, separate_runs):
    generated, _ = separate_runs
    assert generated.checkpoints.complete() == []
    assert generated.exported_step() is None
    assert len(generated.metrics()) == 2
    for row in generated.metrics():
        episodes = pd.read_json(folder / f"experience/steps/step-{row['step']}.jsonl", lines=True)
        assert len(episodes) == 32
        assert episodes.position.nunique() == 4
        assert episodes.prompt.str.contains("How many?", regex=False).all()
        assert episodes.reward.mean() == pytest.approx(row["reward"])


@pytest.mark.usefixtures("separate_runs")
def test_a_run_that_learns_evaluates_on_its_rollout_pods_meanwhile(folder, tmp_path):
    project = shutil.copytree(folder, tmp_path / "project", ignore=shutil.ignore_patterns("learn", "generate"))
    evaluation = ("data.eval=[{name: held, path: sums.jsonl}]", "evaluation={everySteps: 2, atStart: false}")
    scoring = ("rewards=[{name: length}]", "rollout.maxNewTokens=8", "cluster.rollout={replicas: 1}")
    buffer = f"buffer.path={folder / 'experience'}"
    learned = launch(project, "learn", buffer, "training.steps=6", *evaluation, *scoring)
    log = learned.log(1).read_text()
    assert log.index("Evaluating step 2 in the background") < log.index("Step 3/6") < log.index("Evaluation of step 2")
    assert [row["step"] for row in learned.evaluations()] == [2, 4, 6]
    rows = pd.read_parquet(learned.rollouts)
    assert list(rows["step"]) == list(rows["weight_version"])


@pytest.mark.usefixtures("separate_runs")
def test_a_run_that_learns_outlasts_the_death_of_its_only_engine_in_an_evaluation(folder, tmp_path):
    """The reward of the first evaluation has the engine die in the second."""
    project = shutil.copytree(folder, tmp_path / "project", ignore=shutil.ignore_patterns("learn", "generate"))
    (tmp_path / "do-kill_engine_while_it_generates").touch()
    evaluation = ("data.eval=[{name: held, path: sums.jsonl}]", "evaluation={everySteps: 2, atStart: false}")
    scoring = ("rewards=[{name: 'saboteur:reward'}]", "rollout.maxNewTokens=8", "cluster.rollout={replicas: 1}")
    buffer = f"buffer.path={folder / 'experience'}"
    learned = launch(project, "learn", buffer, "training.steps=6", *evaluation, *scoring, ORDERS=str(tmp_path))
    assert learned.next_attempt() == 2
    assert learned.log(1).read_text().count("has joined") == 2
    assert [row["step"] for row in learned.metrics()] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in learned.evaluations()] == [2, 6]
    assert "Step 4 is not evaluated" in learned.log(1).read_text()


def test_learn_takes_the_steps_in_order_and_then_wraps_around(separate_runs):
    first, second = (row["reward"] for row in separate_runs[0].metrics())
    assert first != second
    assert [row["reward"] for row in separate_runs[1].metrics()] == [first, second, first]
    assert separate_runs[1].exported_step() == 3


def test_the_first_learned_step_is_that_of_an_ordinary_run(separate_runs, ordinary):
    learned = separate_runs[1].metrics()[0]
    usual = ordinary[0].metrics()[0]
    assert usual["gradNorm"] > 0
    # The reader weighs each token by the trainer's probability over the engine's, which is 1 but for rounding.
    assert [learned["loss"], learned["gradNorm"]] == pytest.approx([usual["loss"], usual["gradNorm"]], rel=1e-5)


def test_training_keeps_its_completions_in_postgres_and_the_password_nowhere(folder, ordinary):
    directory, episodes, password = ordinary
    assert episodes.groupby("step").size().to_dict() == {1: 32, 2: 32}
    rewards = [row["reward"] for row in directory.metrics()]
    assert episodes.groupby("step").reward.mean().tolist() == pytest.approx(rewards)
    assert [file for file in folder.rglob("*") if file.is_file() and password.encode() in file.read_bytes()] == []
