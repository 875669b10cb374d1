"""What is made of a program's reports, and of NeMo-RL's output."""

import errno
import json
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.progress import curve
from nrl_api.status import MAX_CURVE_POINTS
from nrl_api.storage.appendable_file import AppendableFile
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.reporter.programs import nemo_rl
from nrl_operator.reporter.programs.metrics_log import MetricsLog
from nrl_operator.reporter.programs.program import ProgramMonitor
from nrl_operator.reporter.programs.reports import ProgressReport
from nrl_pod.entrypoint.config import RunnerConfig
from tests.support.common import PROGRAM, spec

FINISHED = AttemptEnded(outcome="Succeeded", message="The program finished")


class Attempt:
    def __init__(self, folder, number=1, **changes):
        (scratch := folder / f"channel-{number}").mkdir(exist_ok=True)
        places = {"run_directory": str(folder / "run"), "channel": str(scratch), "door": str(scratch)}
        self.program = ProgramMonitor(JobConfig(name="a", attempt=number, spec=spec(**PROGRAM | changes), **places))
        self.program.prepare()
        self.config = RunnerConfig.load(scratch / "plan.json")
        self.channel = Channel(scratch, number)

    def reports(self, *lines, tail=()):
        with Path(self.config.progress).open("a") as file:
            file.writelines(line if isinstance(line, str) else json.dumps(line) + "\n" for line in lines)
        self.program.catch_up(None)
        return self.program.summary(list(tail))


def test_steps_and_checkpoints_carry_over_to_the_next_attempt(tmp_path):
    saved = [tmp_path / "run/one", tmp_path / "run/two"]
    first = Attempt(tmp_path)
    for path in saved:
        path.mkdir()
    steps = [{"step": step, "totalSteps": 9, "metrics": {"reward": step / 10}} for step in (1, 2, 3)]
    summary = first.reports(
        *steps, *({"step": step, "checkpoint": str(path)} for step, path in enumerate(saved, 1)), '{"ste'
    )
    assert summary.progress.step == 3
    assert summary.progress.curve == [0.1, 0.2, 0.3]
    assert [checkpoint.step for checkpoint in summary.checkpoints] == [2, 1]
    assert summary.concerns == {"ProgressUnreadable": ""}
    assert Attempt(tmp_path).reports() == summary, "a reporter that restarts reads it all again"

    saved[1].rmdir()
    second = Attempt(tmp_path, 2)
    assert second.config.checkpoints == [str(saved[0])]
    assert second.reports({"step": 2, "metrics": {"reward": 1}}).message == "Training: 2 steps done"
    assert RunDirectory(tmp_path / "run").metrics() == [{"step": 1, "reward": 0.1}, {"step": 2, "reward": 1}]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("step 3\n", "not JSON"),
        ("[" * 10**5 + "\n", "not JSON"),
        ({"stepp": 1}, "did you mean step?"),
        ({"step": 10**30}, "step"),
        ("{" * 2**20 + "\n", "over 1 MiB"),
        ([1], "must be a mapping"),
    ],
    ids=range(6),
)
def test_a_line_that_makes_no_sense_is_a_warning(tmp_path, line, words):
    summary = Attempt(tmp_path).reports(line, {"step": 4})
    assert summary.progress.step == 4
    assert words in summary.concerns["ProgressUnreadable"]


def test_a_metric_that_is_no_number_does_not_hide_its_step(tmp_path):
    progress = (
        Attempt(tmp_path).reports('{"step": 1, "metrics": {"a": NaN, "b": null, "c": -Infinity, "d": 2}}\n').progress
    )
    assert progress.step == 1
    assert progress.metrics == {"d": 2}


@pytest.mark.parametrize(
    ("fields", "kept", "words"),
    [
        ({"metrics": {"loss": 1, "phase": "train"}}, 1, "metrics.phase: must be a number"),
        ({"metrics": {"loss": 1, "best": True, "each": [1], "huge": 10**150}}, 1, "metrics.best"),
        ({"metrics": {"loss": 1, "a" * 65: 2, "": 3, "\ud800": 4}}, 1, "a name must have 1 to 64"),
        ({"metrics": {str(name): 1 for name in range(9000)} | {"loss": 1}}, 32, "32 are kept"),
        ({"metrics": {"loss": 1}, "totalSteps": "many", "epoch": 3}, 1, "totalSteps"),
    ],
    ids=range(5),
)
def test_a_bad_part_of_a_line_costs_neither_its_step_nor_its_checkpoint(tmp_path, fields, kept, words):
    summary = Attempt(tmp_path).reports({"step": 7, "checkpoint": str(tmp_path), **fields})
    assert summary.progress.step == 7
    assert [checkpoint.step for checkpoint in summary.checkpoints] == [7]
    assert len(summary.progress.metrics) == kept
    assert summary.progress.metrics["loss"] == 1
    assert words in summary.concerns["ProgressUnreadable"]


def test_a_last_line_needs_no_line_feed_and_a_step_may_have_a_decimal_point(tmp_path):
    attempt = Attempt(tmp_path)
    assert attempt.reports(json.dumps({"step": 7.0, "checkpoint": str(tmp_path)})).checkpoints == []
    attempt.channel.send(FINISHED)
    assert [checkpoint.step for checkpoint in attempt.reports().checkpoints] == [7]


PROGRAM_FILES = [
    *("samples/step-2.jsonl", "evaluations.jsonl", "metrics.jsonl", "run.yaml", "attempt", "checkpoints.json"),
    *("checkpoints/step-1/manifest.json", "checkpoints/step-2.partial/a", "model.1.partial/a", "sync/a"),
    *("run.yaml.partial", "metrics.jsonl.partial", "checkpoints.json.partial"),
]


@pytest.mark.parametrize("text", ['{"epoch": 1}\n', '{"step": 5, "loss": 0.5}\n', "99\n"])
@pytest.mark.parametrize("written_after_step", [0, 2])
def test_a_programs_own_files_stay_whatever_they_are_called(tmp_path, text, written_after_step):
    attempt = Attempt(tmp_path)
    folder = tmp_path / "run"
    for step in (0, 1, 2, 2, 3, 4):
        if step:
            attempt.reports({"step": step, "metrics": {"loss": 1}, "checkpoint": str(folder)})
        for name in PROGRAM_FILES if step == written_after_step else ():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    second = Attempt(tmp_path, 2)
    assert second.config.refusal is None
    assert second.config.first_step == 4
    assert second.reports({"step": 4, "metrics": {"loss": 2}}).concerns == {"ProgressUnreadable": ""}
    assert RunDirectory(folder).metrics()[-2:] == [{"step": 3, "loss": 1}, {"step": 4, "loss": 2}]
    assert {name: (folder / name).read_text() for name in PROGRAM_FILES} == dict.fromkeys(PROGRAM_FILES, text)


@pytest.mark.parametrize(("line", "is_ours"), [('{"loss": 1.0, "step": 1}\n', True), ('{"epoch": 1}\n', False)])
def test_a_directory_from_before_receipts_resumes_and_keeps_the_programs_files(tmp_path, line, is_ours):
    folder = tmp_path / "run"
    Attempt(tmp_path).reports({"step": 1, "checkpoint": str(folder)})
    shutil.rmtree(folder / ".nrl")
    for name in ("metrics.jsonl", "evaluations.jsonl"):
        (folder / name).write_text(line)
    second = Attempt(tmp_path, 2)
    second.reports({"step": 2}, {"step": 2, "metrics": {"loss": 2}, "checkpoint": str(folder)})
    assert second.config.first_step == 1
    assert (folder / "attempt").read_text() == "2\n"
    assert list(json.loads((folder / "checkpoints.json").read_text())) == ["1", "2"]
    assert (folder / "metrics.jsonl").read_text() == line + '{"loss": 2.0, "step": 2}\n' * is_ours
    assert (folder / "evaluations.jsonl").read_text() == line


def test_a_checkpoint_outside_the_run_directory_leaves_the_status_when_it_is_removed(tmp_path):
    attempt = Attempt(tmp_path)
    (tmp_path / "seen").mkdir()
    attempt.reports(
        {"step": 1, "checkpoint": "/on/a/volume/that/we/lack"}, {"step": 2, "checkpoint": f"{tmp_path}/seen"}
    )
    (tmp_path / "seen").rmdir()
    assert [checkpoint.step for checkpoint in attempt.reports().checkpoints] == [1]


def test_a_full_disk_hides_neither_progress_nor_the_result_and_loses_no_step(tmp_path):
    """The disk is full as far as `AppendableFile.append` can tell."""
    attempt = Attempt(tmp_path)
    with mock.patch.object(AppendableFile, "append", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert attempt.reports({"step": 1}).progress.step == 1
        attempt.channel.send(AttemptEnded(outcome="Stopped", message="Stopped"))
        summary = attempt.reports(
            {"step": 1, "checkpoint": str(tmp_path)}, *({"step": step} for step in range(2, 2501))
        )
    assert summary.ended.outcome == "Stopped"
    assert "No space left" in summary.concerns["ProgressUnreadable"]
    assert RunDirectory(tmp_path / "run").checkpoint_paths() == {1: str(tmp_path)}
    assert attempt.reports().concerns == {"ProgressUnreadable": ""}
    assert [row["step"] for row in RunDirectory(tmp_path / "run").metrics()] == list(range(1, 2501))


def test_the_memory_for_a_run_does_not_grow_with_its_steps(tmp_path):
    def peak_for(steps):
        directory = RunDirectory(tmp_path / str(steps))
        directory.write_metrics(
            {"reward": step / steps, "stepSeconds": 2.0, "step": step, "a" * 900: 1.0} for step in range(1, steps + 1)
        )
        tracemalloc.start()
        metrics_log = MetricsLog(directory)
        metrics_log.add(ProgressReport(step=steps - 100, metrics={"reward": 1, "stepSeconds": 2}))
        metrics_log.write()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert metrics_log.progress().curve == pytest.approx(
            curve([step / steps for step in range(steps - 100)]), abs=0.01
        )
        assert metrics_log.seconds_until(1234) == pytest.approx(2468)
        assert [row["step"] for row in directory.metrics()] == list(range(1, steps - 99))
        return peak

    assert peak_for(12_000) < 1.2 * peak_for(3000)


def test_a_failure_is_explained_by_its_last_lines(tmp_path):
    attempt = Attempt(tmp_path)
    attempt.channel.send(AttemptEnded(outcome="Failed", cause="Exception", message="The program exited with code 1"))
    ended = attempt.reports(tail=["ModuleNotFoundError: No module named 'x'", "The program exited with code 1"]).ended
    assert ended.cause == "BadSetup"
    assert ended.signature == "Missing module"
    assert ended.message == "The program exited with code 1: ModuleNotFoundError: No module named 'x'"


def test_code_that_is_missing_is_refused_through_the_runner(tmp_path):
    refusal = json.loads(Attempt(tmp_path, code={"snapshot": "0" * 64}).config.refusal)
    assert refusal["cause"] == "BadInput"
    assert "launch the run from its folder" in refusal["message"]


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from(["keep", "write", "restart"])), max_size=12))
def test_each_step_is_there_once_with_its_last_values(tmp_path_factory, reports):
    directory = RunDirectory(tmp_path_factory.mktemp("run"))
    metrics_log = MetricsLog(directory)
    expected = []
    for turn, (step, then) in enumerate(reports):
        metrics_log.add(ProgressReport(step=step, metrics={"turn": turn}))
        expected = [row for row in expected if row["step"] < step] + [{"step": step, "turn": turn}] * bool(step)
        if then != "keep":
            metrics_log.write()
            assert directory.metrics() == expected
        metrics_log = MetricsLog(directory) if then == "restart" else metrics_log


@given(st.lists(st.floats(0, 1), max_size=200))
def test_the_curve_is_bounded_and_stays_within_the_values(values):
    points = curve(values)
    assert len(points) == min(len(values), MAX_CURVE_POINTS)
    assert all(min(values) - 1e-3 <= point <= max(values) + 1e-3 for point in points)


def test_nemo_rl_is_told_what_the_user_has_not_said():
    entrypoint = ["python", "run.py", "++logger.log_dir=/logs", "a b"]
    hardware = {"trainer": {"replicas": 3, "gpus": 8}}
    command = nemo_rl.command(
        spec(**PROGRAM | {"entrypoint": entrypoint}, framework="nemo-rl", cluster=hardware), "/my runs"
    )
    assert command == [
        *entrypoint,
        *("cluster.num_nodes=3", "cluster.gpus_per_node=8", "checkpointing.enabled=true"),
        'checkpointing.checkpoint_dir="/my runs/checkpoints"',
    ]


@pytest.mark.parametrize(("folder", "refused"), [("/workspace/mine", False), ("/data/mine", True), ("results", True)])
def test_nemo_rls_checkpoints_must_be_where_they_can_be_seen(folder, refused):
    run = spec(**PROGRAM | {"entrypoint": ["run", f"checkpointing.checkpoint_dir={folder}"]}, framework="nemo-rl")
    assert bool(run.cluster_errors()) is refused


STEP = ["=" * 25 + " Step 3/50 " + "=" * 25, "📊 Training Results:", "  • loss: 0.5", "  • Total step time: 2.50s"]
TIMEOUT = "Timeout has been reached, stopping training early"


@pytest.mark.parametrize(
    ("arguments", "last", "checkpoint", "expected"),
    [
        ([], "", 7, ("Succeeded", None)),
        ([], TIMEOUT, 8, ("Stopped", "Yielded")),
        ([], TIMEOUT, 7, ("Failed", "Exception")),
        (["dpo.max_num_steps=8"], TIMEOUT, 8, ("Succeeded", None)),
        ([], f"(Worker pid=3) {TIMEOUT}", 8, ("Succeeded", None)),
        ([], "❌ Error in async loop: x", 8, ("Failed", "Exception")),
    ],
)
def test_what_nemo_rls_exit_with_0_means(arguments, last, checkpoint, expected):
    output = nemo_rl.OutputParser(arguments, first_step=7)
    (report,) = filter(None, map(output.read, [*STEP, last]))
    assert report.step == 8
    assert report.metrics == {"loss": 0.5, "stepSeconds": 2.5}
    result = output.true_result(FINISHED, checkpoint)
    assert (result.outcome, result.cause) == expected


def single_controller_step(step):
    lines = [
        *("⏱️  Timing:", "  • Total step time: 2.50s", "  • train: 1.00s (40.0%)"),
        *(
            "step_metrics={'loss': 0.5, 'grad_norm': 1.0, 'reward': 0.25}",
            f"train step {step}/50  trainer_v=1  lag=0  ",
        ),
    ]
    return [f"\x1b[36m(SingleControllerActor pid=7, ip=10.0.0.2)\x1b[0m {line}" for line in lines]


@pytest.mark.parametrize(
    ("lines_of", "metrics"),
    [
        (single_controller_step, {"stepSeconds": 2.5, "loss": 0.5, "reward": 0.25}),
        (lambda _: [STEP[0], "  • Loss: 0.5 (per-MB-mean: 0.1)", STEP[3]], {"stepSeconds": 2.5, "loss": 0.5}),
        (lambda step: [*STEP[:3], f"📊 Efficiency Summary (Step {step}):"], {"loss": 0.5}),
        (lambda _: [*STEP, "(Worker pid=3)   • Total step time: 9.00s"], {"stepSeconds": 2.5, "loss": 0.5}),
    ],
    ids=["single controller", "cross-tokenizer distillation", "asynchronous PPO", "GRPO"],
)
def test_each_of_nemo_rls_entry_points_shows_its_steps(lines_of, metrics):
    output = nemo_rl.OutputParser([], first_step=7)
    reports = filter(None, map(output.read, [*lines_of(8), *lines_of(9)]))
    last_by_step = {report.step: (report.total_steps, report.metrics) for report in reports}
    assert last_by_step == {8: (50, metrics), 9: (50, metrics)}
