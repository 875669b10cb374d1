"""What `status`, `list` and the progress view show. kubectl is a stand-in."""

from hypothesis import given
from hypothesis import strategies as st

from kubectl_nrl.output import terminal
from kubectl_nrl.output.progress import ProgressView
from nrl_api.status import MAX_METRICS, Progress
from tests.support.common import PROGRAM
from tests.support.plugin.stored_runs import StandIn


def test_the_curve_rises_with_the_reward():
    assert terminal.chart([0, 0.25, 0.5, 1], height=2, width=4).splitlines() == ["1 ┤  ▁█", "0 ┤▁▅██"]
    assert terminal.chart([0.5, 0.5], width=2) == "0.5 ┤▄▄"


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=60))
def test_any_curve_fits_a_terminal(values):
    lines = terminal.chart(values).splitlines()
    assert max(map(len, lines)) <= 78
    assert len(lines[-1].partition("┤")[2].replace(" ", "")) >= len(values)


def test_a_program_that_is_paused_and_has_no_total(tmp_path, monkeypatch, nrl, capsys):
    StandIn(tmp_path, monkeypatch).run(
        spec=PROGRAM | {"entrypoint": ["python", "my train.py"]},
        progress={"step": 7, "curve": [0.1, 0.9]},
        problems=["no column\nanswr", "no \x1b[2Jmodule"],
        diagnosis={"signature": "oom", "cause": "It is too large", "remedy": "Make it smaller"},
        paused=[{"who": "Rank 1", "where": "a.py:3 in f", "pid": 1}],
        commit="abc123",
        keptCluster={"until": "2999-01-01T00:00:00Z"},
    )
    lines = [" ".join(line.split()) for line in nrl("status", "demo")[1].splitlines()]
    assert set(lines) >= {
        "Command: python 'my train.py'",
        "Step: 7",
        "Commit: abc123",
        "- no column answr",
        "- no \\x1b[2Jmodule",
        "Cause: It is too large",
        "Remedy: Make it smaller",
        "Reward, up to step 7",
        "0.9 ┤ ███",
        "Rank 1 a.py:3 in f breakpoint",
        "Attach with: kubectl nrl debug demo",
    }
    assert any(line.startswith("Pods: kept for") for line in lines)
    assert nrl("list")[1].splitlines()[1].split()[:3] == ["demo", "Succeeded", "7"]
    with ProgressView() as view:
        view.advance(Progress(step=7))
    assert capsys.readouterr().out == "step 7\n"


def test_a_goodput_that_is_not_known_is_not_shown_as_zero(tmp_path, monkeypatch, nrl):
    usage = {"heldSeconds": 60, "countedAt": "2026-01-01T00:00:00Z"}
    StandIn(tmp_path, monkeypatch).run("line", spec=PROGRAM, usage=usage)
    assert "GPU-hours in 1m0s\n" in nrl("status", "line")[1]


def test_the_time_of_a_step_is_shown_by_phase(tmp_path, monkeypatch, nrl):
    metrics = {"stepSeconds": 9, "generateSeconds": 3, "learnSeconds": 6, "saveSeconds": 1, "loss": 2}
    StandIn(tmp_path, monkeypatch).run(progress={"step": 7, "metrics": metrics})
    shown = " ".join(nrl("status", "demo")[1].split())
    assert "to step 7 learn 6.00 s 60% generate 3.00 s 30% save 1.00 s 10% Metrics stepSeconds 9.0 loss 2.0" in shown


def test_the_speed_is_shown_however_many_parts_the_reward_has(tmp_path, monkeypatch, nrl):
    parts = {f"reward/part-{number}": 1 for number in range(2 * MAX_METRICS)}
    metrics = parts | {"mfu": 0.4123, "tokensPerSecondPerGpu": 24120}
    StandIn(tmp_path, monkeypatch).run(progress={"step": 7, "metrics": metrics})
    assert "Speed: 24,120 tokens a second per GPU, MFU 41.2%" in " ".join(nrl("status", "demo")[1].split())
