"""What is made of a program's reports, and of NeMo-RL's output."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nrl_api.assignment import Assignment
from nrl_api.channel import Channel
from nrl_api.events import Ended
from nrl_api.progress import curve
from nrl_api.run_directory import RunDirectory
from nrl_api.status import MAX_CURVE_POINTS
from nrl_operator.programs import nemo_rl
from nrl_operator.programs.ledger import Ledger
from nrl_operator.programs.program import Program
from nrl_operator.programs.reports import Report
from nrl_pod.plan import Plan
from tests.support import PROGRAM, spec

FINISHED = Ended(outcome="Succeeded", message="The program finished")


class Attempt:
    def __init__(self, folder, number=1, **changes):
        (scratch := folder / f"channel-{number}").mkdir(exist_ok=True)
        places = {"run_directory": str(folder / "run"), "channel": str(scratch), "door": str(scratch)}
        self.program = Program(Assignment(name="a", attempt=number, spec=spec(**PROGRAM | changes), **places))
        self.program.prepare()
        self.plan, self.channel = Plan.load(scratch / "plan.json"), Channel(scratch, number)

    def says(self, *lines, tail=()):
        with Path(self.plan.progress).open("a") as file:
            file.writelines(line if isinstance(line, str) else json.dumps(line) + "\n" for line in lines)
        self.program.catch_up(None)
        return self.program.summary(list(tail))


def test_steps_and_checkpoints_carry_over_to_the_next_attempt(tmp_path):
    saved = [tmp_path / "run/one", tmp_path / "run/two"]
    first = Attempt(tmp_path)
    for path in saved:
        path.mkdir()
    steps = [{"step": step, "totalSteps": 9, "metrics": {"reward": step / 10}} for step in (1, 2, 3)]
    summary = first.says(*steps, *({"step": at, "checkpoint": str(path)} for at, path in enumerate(saved, 1)), '{"ste')
    assert (summary.progress.step, summary.progress.curve) == (3, [0.1, 0.2, 0.3])
    assert ([each.step for each in summary.checkpoints], summary.concerns) == ([2, 1], {"ProgressUnreadable": ""})
    assert Attempt(tmp_path).says() == summary, "a reporter that restarts reads it all again"

    saved[1].rmdir()
    second = Attempt(tmp_path, 2)
    assert second.plan.environment["NRL_CHECKPOINT"] == str(saved[0])
    assert second.says({"step": 2, "metrics": {"reward": 1}}).message == "Training: 2 steps done"
    assert RunDirectory(tmp_path / "run").metrics() == [{"step": 1, "reward": 0.1}, {"step": 2, "reward": 1}]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("step 3\n", "not JSON"),
        ("[" * 10**5 + "\n", "not JSON"),
        ({"stepp": 1}, "did you mean step?"),
        ({"step": 10**30}, "step"),
        ({"step": 1, "metrics": {"loss": "low"}}, "metrics.loss"),
        ({"step": 1, "metrics": {str(name): 1 for name in range(33)}}, "metrics"),
        ([1], "must be a mapping"),
    ],
    ids=range(7),
)
def test_a_line_that_makes_no_sense_is_a_warning(tmp_path, line, words):
    summary = Attempt(tmp_path).says(line, {"step": 4})
    assert (summary.progress.step, words in summary.concerns["ProgressUnreadable"]) == (4, True)


def test_a_metric_that_is_no_number_does_not_hide_its_step(tmp_path):
    progress = (
        Attempt(tmp_path).says('{"step": 1, "metrics": {"a": NaN, "b": null, "c": -Infinity, "d": 2}}\n').progress
    )
    assert (progress.step, progress.metrics) == (1, {"d": 2})


def test_a_program_that_writes_our_metrics_is_told_so(tmp_path):
    attempt = Attempt(tmp_path)
    (tmp_path / "run/metrics.jsonl").write_text('{"epoch": 1}\n')
    assert "is nrl's to write" in attempt.says().concerns["ProgressUnreadable"]
    assert "is nrl's to write" in Attempt(tmp_path, 2).plan.refusal


def test_a_failure_is_explained_by_its_last_lines(tmp_path):
    attempt = Attempt(tmp_path)
    attempt.channel.send(Ended(outcome="Failed", cause="Exception", message="The program exited with code 1"))
    ended = attempt.says(tail=["ModuleNotFoundError: No module named 'x'", "The program exited with code 1"]).ended
    assert (ended.cause, ended.signature) == ("BadSetup", "Missing module")
    assert ended.message == "The program exited with code 1: ModuleNotFoundError: No module named 'x'"


def test_code_that_is_missing_is_refused_through_the_runner(tmp_path):
    refusal = json.loads(Attempt(tmp_path, code={"snapshot": "0" * 64}).plan.refusal)
    assert (refusal["cause"], "launch the run from its folder" in refusal["message"]) == ("BadInput", True)


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from(["keep", "write", "restart"])), max_size=12))
def test_each_step_is_there_once_with_its_last_values(tmp_path_factory, reports):
    directory = RunDirectory(tmp_path_factory.mktemp("run"))
    ledger, expected = Ledger(directory), []
    for turn, (step, then) in enumerate(reports):
        ledger.add(Report(step=step, metrics={"turn": turn}))
        expected = [row for row in expected if row["step"] < step] + [{"step": step, "turn": turn}] * bool(step)
        if then != "keep":
            ledger.write()
            assert directory.metrics() == expected
        ledger = Ledger(directory) if then == "restart" else ledger


@given(st.lists(st.floats(0, 1), max_size=200))
def test_the_curve_is_bounded_and_stays_within_the_values(values):
    points = curve(values)
    assert len(points) == min(len(values), MAX_CURVE_POINTS)
    assert all(min(values) - 1e-3 <= point <= max(values) + 1e-3 for point in points)


def test_nemo_rl_is_told_what_the_user_has_not_said():
    given = ["python", "run.py", "++logger.log_dir=/logs", "a b"]
    hardware = {"trainer": {"replicas": 3, "gpus": 8}}
    command = nemo_rl.command(
        spec(**PROGRAM | {"entrypoint": given}, framework="nemo-rl", cluster=hardware), "/my runs"
    )
    assert command == [
        *given,
        *("cluster.num_nodes=3", "cluster.gpus_per_node=8", "checkpointing.enabled=true"),
        'checkpointing.checkpoint_dir="/my runs/checkpoints"',
    ]


@pytest.mark.parametrize(("folder", "refused"), [("/workspace/mine", False), ("/data/mine", True), ("results", True)])
def test_nemo_rls_checkpoints_must_be_where_they_can_be_seen(folder, refused):
    run = spec(**PROGRAM | {"entrypoint": ["run", f"checkpointing.checkpoint_dir={folder}"]}, framework="nemo-rl")
    assert bool(run.cluster_obstacles()) is refused


STEP = ["=" * 25 + " Step 3/50 " + "=" * 25, "📊 Training Results:", "  • loss: 0.5", "  • Total step time: 2.50s"]
TIMEOUT = "Timeout has been reached, stopping training early"


@pytest.mark.parametrize(
    ("arguments", "last", "checkpoint", "ending"),
    [
        ([], "", 7, ("Succeeded", None)),
        ([], TIMEOUT, 8, ("Stopped", "Yielded")),
        ([], TIMEOUT, 7, ("Failed", "Exception")),
        (["dpo.max_num_steps=8"], TIMEOUT, 8, ("Succeeded", None)),
        ([], f"(Worker pid=3) {TIMEOUT}", 8, ("Succeeded", None)),
        ([], "❌ Error in async loop: x", 8, ("Failed", "Exception")),
    ],
)
def test_what_nemo_rls_exit_with_0_means(arguments, last, checkpoint, ending):
    output = nemo_rl.Output(arguments, first_step=7)
    (report,) = filter(None, map(output.read, [*STEP, last]))
    assert (report.step, report.metrics) == (8, {"loss": 0.5, "stepSeconds": 2.5})
    verdict = output.verdict(FINISHED, checkpoint)
    assert (verdict.outcome, verdict.cause) == ending
