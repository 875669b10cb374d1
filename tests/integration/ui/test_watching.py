"""The pages that show runs."""

import json
import shutil

import pytest

from e2e.cluster.shell import until
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.local.attempts import LocalAttempt
from kubectl_nrl.manifest import differences
from kubectl_nrl.ui import cluster_runs
from kubectl_nrl.ui.background import BackgroundCache
from kubectl_nrl.ui.local_runs import LocalRuns
from nrl_api.errors import UserError
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, AttemptSummary, ProgressUpdate
from nrl_api.redaction.secret_names import HIDDEN, without_secrets
from nrl_api.status import Progress
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer.queries import ReadCurves
from nrl_trainer.stored_rollouts.rows import GeneratedRows
from tests.support.common import manifest, spec, tiny_run, write_manifest
from tests.support.plugin.stored_runs import StandIn, attempt, write_checkpoint
from tests.support.stored_rollouts import episode, group, step_rows, store
from tests.support.ui.run_directories import MARKUP, finished_run

TABS = ("Curves", "Time", "Attempts", "Checkpoints", "Samples", "Logs", "Spec")


def table(page):
    return page.app.dataframe[-1].value.to_dict("records")


def enabled(page):
    return [button.label for button in page.app.button if not button.disabled and button.label != "Copy to form"]


def test_a_run_directory_opens_with_every_tab(pages, no_cluster, tmp_path):
    directory = finished_run(tmp_path / "elsewhere", text=MARKUP, env=[{"name": "KEY", "value": "secret"}])
    write_checkpoint(directory, 20, {"weights": b"123"}, reward=0.5)
    page = pages("run", run=str(directory.path))
    titles = ["Reward", "Reward's parts", "Loss", "KL", "Entropy", "Response length, in tokens", "Evaluation on test"]
    assert page.lines("heading") == titles
    assert [row["Phase"] for row in table(page.draw(view="Time"))] == ["generate", "learn", "score"]
    assert sum(row["Share"] for row in table(page)) == pytest.approx(100)
    assert [row["Attempt"] for row in table(page.draw(view="Attempts"))] == [1]
    assert [(row["Step"], row["State"]) for row in table(page.draw(view="Checkpoints"))] == [(20, "whole")]
    assert page.draw(view="Samples").lines("passage") == ["2+2?", "4", MARKUP]
    assert page.draw(view="Logs").app.code[0].value == f"Step 1\n{MARKUP}"
    assert "secret" not in page.draw(view="Spec").app.code[0].value


def test_the_samples_tab_searches_all_completions(pages, no_cluster, tmp_path):
    directory = finished_run(tmp_path / "runs/a")
    groups = [group(7, [episode(MARKUP, -1)])]
    store(directory, step_rows(1), GeneratedRows(2, "train", groups, groups), step_rows(3))
    page = pages("run", run=str(directory.path))
    assert page.draw(view="Samples", order="The worst").lines("passage")[:3] == ["question 7", "7", MARKUP]
    page.draw(view="Samples", order=None, row=1, search="-1-0")
    assert page.lines("passage") == ["question 1", "1", "train 1-1-0", "train 3-1-0"]
    assert "no completion of a matches" in page.draw(view="Samples", search="nothing").lines("quiet")[-1]


@pytest.mark.parametrize("damage", [".nrl/run.yaml", "metrics.jsonl", "samples/step-20.jsonl", "logs/attempt-1.json"])
def test_a_damaged_file_breaks_no_page(damage, pages, no_cluster, tmp_path):
    directory = finished_run(tmp_path / "runs/a")
    (directory.path / damage).write_bytes(b"[\xff{\n")
    assert [row["Name"] for row in table(pages("runs"))] == ["a"]
    page = pages("run", run=str(directory.path))
    messages = [line for tab in TABS for tone in ("problem", "warning") for line in page.draw(view=tab).lines(tone)]
    assert bool(messages) == (not damage.startswith("logs"))


def test_a_folder_that_holds_no_run_is_named(pages, no_cluster, tmp_path):
    write_manifest(tmp_path / "run.yaml", manifest())
    assert pages("run", run=str(tmp_path)).lines("problem")[0].startswith(f"{tmp_path} is no run directory")


def test_the_table_has_the_clusters_runs_and_the_local_ones(pages, tmp_path, monkeypatch):
    progress = {"step": 5, "totalSteps": 20, "metrics": {"reward": 0.25}}
    StandIn(tmp_path, monkeypatch).run("there", "Running", progress=progress)
    finished_run(tmp_path / "runs/sweep/here")
    here, there = table(pages("runs"))
    assert (here["Name"], here["Where"], here["Step"]) == ("here", str(tmp_path / "runs/sweep/here"), "20")
    assert [there[key] for key in ("Name", "Phase", "Step", "Progress", "Reward")] == [
        "there",
        "Running",
        "5 / 20",
        25,
        0.25,
    ]


def test_a_finished_run_is_read_through_one_pod_which_then_goes(pages, tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path, monkeypatch)
    attempts = [attempt(1) | {"cause": "Preempted", "message": MARKUP}, attempt(2, "Succeeded")]
    stand_in.run(attempts=attempts).write_metrics([{"step": 1, "loss": 2}])
    page = pages("run", run="default/demo")
    assert page.lines("heading") == ["Loss"]
    assert enabled(page) == []
    assert table(page.draw(view="Attempts"))[1]["Cause"] == "Preempted"
    assert page.lines("")[-1] == f"Attempt 1: {MARKUP}"
    monkeypatch.setattr(cluster_runs, "IDLE_SECONDS", 0)
    assert page.draw(view="Logs").lines("quiet") == ["The log is empty."]
    assert len(stand_in["created"]) == 1
    until("the reader to go", lambda: not stand_in["pod"], 10, every=0.05)


def test_a_pod_that_reads_after_a_pause_goes_too(pages, tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path, monkeypatch)
    stand_in.run(attempts=[attempt(1, "Succeeded")])
    monkeypatch.setattr(cluster_runs, "IDLE_SECONDS", 0)
    run = cluster_runs.ClusterRuns(Kubectl()).get("default/demo")
    for pods in (1, 2):
        run.query(ReadCurves())
        run.storage.idle_timer.join()
        assert len(stand_in["created"]) == pods
        assert not stand_in["pod"]


def test_without_the_right_to_read_the_storage_the_status_gives_the_curve(pages, tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path, monkeypatch)
    stand_in.run(phase="Running", progress={"step": 3, "curve": [0, 0.5, 1]})
    stand_in.set(forbidden=["create"])
    page = pages("run", run="default/demo")
    assert "forbidden" in page.lines("problem")[0].lower()
    assert page.lines("heading") == ["Reward"]
    assert enabled(page) == ["Stop", "Checkpoint"]


def test_runs_are_overlaid_with_their_differences(pages, no_cluster, tmp_path):
    one = finished_run(tmp_path / "runs/a")
    other = finished_run(tmp_path / "b", training={"learningRate": 0.5})
    page = pages("compare", run=[str(one.path), str(other.path)])
    chart = json.loads(page.app.get("vega_lite_chart")[0].proto.spec)
    assert chart["encoding"]["color"]["scale"]["domain"] == ["a", "b"]
    assert table(page) == [{"Field": "training.learningRate", "a": "1e-06", "b": "0.5"}]


def test_a_default_that_is_spelled_out_is_no_difference_and_a_preset_is():
    bare = manifest(rewards=[{"name": "math"}, {"name": "length"}])["spec"]
    assert differences.between([manifest()["spec"], spec(suspend=True).document()]) == {}
    assert differences.between([manifest()["spec"], bare])["rewards[1].name"] == [None, "length"]
    assert differences.between([bare, bare | {"algorithm": {"name": "dapo"}}])["algorithm.clip.high"] == ["0.2", "0.28"]


def test_hidden_values_that_differ_are_a_difference_unless_they_are_unknown():
    one, other = (manifest(env=[{"name": "LEVEL", "value": value}])["spec"] for value in "12")
    assert differences.between([one, other]) == {"env[0].value": [HIDDEN, HIDDEN]}
    assert differences.between([one, one, without_secrets(one)]) == {}


def test_a_local_run_is_reached_through_its_channel_while_it_lives(pages, no_cluster, tmp_path):
    directory = finished_run(tmp_path / "runs/a")
    channel = Channel(tmp_path / "channel", 2)
    (tmp_path / "channel").mkdir()
    local_attempt = LocalAttempt(number=2, channel=str(tmp_path / "channel"))
    local_attempt.save(directory)
    channel.send(ProgressUpdate(progress=Progress(step=21, total_steps=50)))
    page = pages("run", run=str(directory.path)).draw(view="Attempts")
    assert page.app.metric[0].value == "21 of 50"
    assert enabled(page) == ["Stop", "Checkpoint"]
    assert page.click("Checkpoint").lines("quiet") == ["Asked for a checkpoint…"]
    assert enabled(page.click("Stop")) == []
    assert channel.stop_requested
    assert channel.save_request

    shutil.rmtree(tmp_path / "channel")
    assert "killed" in LocalRuns(tmp_path).get(str(directory.path)).status.message
    local_attempt.end(
        AttemptSummary(ended=AttemptEnded(outcome="Failed", cause="OutOfGpuMemory", message="No room"))
    ).save(directory)
    page.context.invalidate_runs()
    assert [table(page.draw())[0][key] for key in ("Outcome", "Cause")] == ["Failed", "OutOfGpuMemory"]


def test_the_last_value_stays_when_the_next_fetch_fails():
    def fail():
        raise UserError("gone")

    cache = BackgroundCache()
    assert cache.get("key", lambda: 1, version=1, wait=10).value == 1
    assert cache.get("key", fail, version=1, wait=10).error is None
    assert vars(cache.get("key", fail, version=2, wait=10)) == {"value": 1, "error": "gone"}


@pytest.mark.slow
def test_a_local_launch_trains_saves_stops_and_resumes(open_form, project, tmp_path):
    changes = {"training": {"steps": 10**4}, "checkpoints": {"everySteps": 10**4}, "storage": None}
    folder = shutil.copytree(project, tmp_path / "my project")
    form = open_form(write_manifest(folder / "run.yaml", tiny_run(**changes)))
    key = form.launch(local=True)

    def wait_for(what, check):
        return until(what, lambda: check(run := form.context.local.get(key)) and run, 120, every=0.2)

    try:
        wait_for("a step", lambda run: run.status.progress and run.status.progress.step).actions()["Checkpoint"]()
        wait_for("the save", lambda run: run.status.save_answer).actions()["Stop"]()
        stopped = wait_for("the stop", lambda run: "Resume" in run.actions())
        step = stopped.status.progress.step
        assert (stopped.phase, RunDirectory(key).checkpoints.complete()[0].step) == ("Suspended", step)
        stopped.actions()["Resume"]()
        resumed = wait_for("a later step", lambda run: run.status.progress.step > step)
        assert [(entry.outcome, entry.resumed_from) for entry in resumed.status.attempts] == [
            ("Stopped", 0),
            (None, step),
        ]
    finally:
        form.context.local.get(key).actions().get("Stop", list)()
        wait_for("the end", lambda run: not run.channel)
