"""From rows of metrics to what the status holds."""

import json

from hypothesis import given
from hypothesis import strategies as st

from nrl_api.protocol.events import AttemptSummary, EvaluationsUpdate, ProgressUpdate
from nrl_api.protocol.progress import evaluations_of, progress_of
from nrl_api.status import MAX_EVALUATIONS, MAX_METRIC_NAME, MAX_METRICS, Evaluated, Progress


def test_the_curve_is_of_the_loss_until_there_is_a_reward():
    rows = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0}, {"step": 3, "loss": 0.0, "reward": 0.5}]
    curves = [
        (progress.curve_of, progress.curve) for progress in (progress_of(step, 3, rows[:step], 0) for step in range(4))
    ]
    assert curves == [(None, []), ("loss", [3]), ("loss", [3, 2]), (None, [0.5])]


def test_what_is_no_number_is_left_out():
    rows = [{"step": 1, "loss": 1.0}, {"step": 2, "loss": float("nan"), "gradNorm": float("inf"), "rows": 4}]
    assert progress_of(2, 2, rows, 0).metrics == {"rows": 4}
    assert progress_of(2, 2, rows, 0).curve == [1]
    assert evaluations_of(rows)[1].metrics == {"rows": 4}


@given(st.integers(0, 30))
def test_the_first_evaluation_and_the_latest_stay(count):
    steps = [evaluation.step for evaluation in evaluations_of([{"step": step} for step in range(count)])]
    assert steps == [step for step in range(count) if step == 0 or step > count - MAX_EVALUATIONS]
    sent = EvaluationsUpdate(evaluations=[Evaluated(step=step, metrics={}) for step in range(count)])
    assert [evaluation.step for evaluation in AttemptSummary().after(sent).evaluations] == steps


def test_any_number_of_parts_fits_and_pushes_out_no_main_result():
    parts = {f"eval/a/reward/{number}".ljust(MAX_METRIC_NAME, "x"): 1 / 3 for number in range(1000)}
    row = {"step": 1, "x" * 10**6: 0.0} | parts | {"eval/b/reward": 1.0}
    evaluations = evaluations_of([row] * 50)
    for metrics in (progress_of(1, 1, [row], 0).metrics, evaluations[0].metrics):
        assert len(metrics) == MAX_METRICS
        assert list(metrics)[-1] == "eval/b/reward"
    assert len(json.dumps([evaluation.document() for evaluation in evaluations])) < 200_000


def test_the_message_says_what_the_mode_does():
    def message(activity, step, total):
        return (
            AttemptSummary()
            .after(ProgressUpdate(progress=Progress(step=step, total_steps=total), activity=activity))
            .message
        )

    assert message("Training", 2, 5) == "Training: 2 of 5 steps done"
    assert message("Generating", 2, None) == "Generating: 2 steps done"
    assert message("Evaluating", 0, None) == "Evaluating the model"
