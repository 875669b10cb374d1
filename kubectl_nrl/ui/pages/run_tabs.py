"""The tabs of a run's page. Only the open one reads anything."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime
from statistics import fmean

import streamlit as st

from kubectl_nrl.output import results, terminal
from kubectl_nrl.storage import checkpoints
from kubectl_nrl.ui.background import every
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import charts, plain, samples_tab
from kubectl_nrl.ui.run_view import RunView, is_local_key
from nrl_api.protocol.progress import step_phases
from nrl_api.redaction.secret_names import without_secrets
from nrl_api.schema import yaml_text
from nrl_api.status import Attempt
from nrl_operator.transfer.curves import Curve
from nrl_operator.transfer.queries import ReadCurves, ReadTail, RunCurves

_LOG_TAIL_BYTES = 2**16
_REWARD_PREFIX = "reward/"  # Each reward function's own metric has this prefix.


def draw(context: AppContext, run: RunView) -> None:
    tabs = st.tabs(list(_TABS), key="view", on_change="rerun")
    for tab, draw_tab in zip(tabs, _TABS.values(), strict=True):
        if tab.open:
            with tab:
                draw_tab(context, run)


def _read_curves(context: AppContext, run: RunView) -> RunCurves | None:
    """Returns the run's curves, or else draws a line that says why there are none."""
    with st.container():
        run_curves = plain.value_or_notice(context.query(run, ReadCurves()), run.waiting_message)
        if run_curves and not run_curves.metrics.by_name and not run_curves.evaluations.by_name:
            plain.line("No step has finished.", "quiet")
            return None
    return run_curves


def _curves_tab(context: AppContext, run: RunView) -> None:
    placeholder = st.empty()
    if not context.has_response(run, ReadCurves()):
        with placeholder.container():
            _draw_status_curve(run)
    run_curves = _read_curves(context, run)
    if not run_curves:
        return
    placeholder.empty()

    charts_container = st.container()  # The charts stand above the picker that they depend on.
    all_curves = run_curves.metrics.by_name | run_curves.evaluations.by_name
    other_metrics = sorted(name for name in all_curves if name not in charts.MAIN_TITLES)
    selected = st.multiselect("More metrics", other_metrics, key="more", placeholder="Choose", persist_state="session")
    selected_charts = {name: {name: all_curves[name]} for name in selected if name in all_curves}
    with charts_container:
        charts.line_charts(_default_charts(run_curves) | selected_charts)
    charts.caveats(run_curves.metrics)


def _default_charts(run_curves: RunCurves) -> dict[str, dict[str, Curve]]:
    """Returns the curves that are drawn unasked, by the title of their chart."""
    metrics = run_curves.metrics.by_name
    reward_parts = {
        name.removeprefix(_REWARD_PREFIX): curve for name, curve in metrics.items() if name.startswith(_REWARD_PREFIX)
    }
    curves_by_title = {"Reward": {}, "Reward's parts": reward_parts}  # These two come first.
    for name, title in charts.MAIN_TITLES.items():
        if name in metrics:
            curves_by_title[title] = {title: metrics[name]}
    for eval_set, curves in results.by_set(run_curves.evaluations.by_name).items():
        main_curves = {name: curve for name, curve in curves.items() if results.is_main(name)}
        curves_by_title[f"Evaluation on {eval_set}"] = main_curves
    return curves_by_title


def _draw_status_curve(run: RunView) -> None:
    """Draws the status's coarse curve, which serves until the storage responds, and a user who may not read that."""
    progress = run.status.progress
    if not progress or not progress.curve:
        return
    values = progress.curve
    steps = [progress.step * (index + 1) // len(values) for index in range(len(values))]
    title = charts.MAIN_TITLES.get(progress.curve_of or "reward", "Reward")
    curve = Curve(first=1, steps=steps, means=values, lows=values, highs=values)
    charts.line_charts({title: {title: curve}})


def _time_tab(context: AppContext, run: RunView) -> None:
    run_curves = _read_curves(context, run)
    if not run_curves:
        return
    step_curve = run_curves.metrics.by_name.get("stepSeconds")
    phase_curves = step_phases(run_curves.metrics.by_name)
    if not step_curve or not phase_curves:
        plain.line("This run does not say where the time of a step goes.", "quiet")
        return
    phase_curves = {name: _resample(curve, like=step_curve) for name, curve in phase_curves.items()}
    mean_seconds = {name: fmean(curve.means) for name, curve in phase_curves.items()}
    total_seconds = sum(mean_seconds.values()) or 1
    slowest_first = sorted(mean_seconds.items(), key=lambda item: item[1], reverse=True)
    rows = [
        {"Phase": name, "Seconds": seconds, "Share": 100 * seconds / total_seconds} for name, seconds in slowest_first
    ]

    chart_column, table_column = st.columns([2, 1])
    with chart_column:
        charts.stacked_seconds(phase_curves)
    with table_column:
        column_config = {"Seconds": st.column_config.NumberColumn(format="%.2f"), "Share": plain.PERCENT_COLUMN}
        plain.table(rows, column_config=column_config)
        st.caption("The mean of all steps.")


def _resample(curve: Curve, like: Curve) -> Curve:
    """Returns a phase's curve at the steps of another, so that phases can be stacked.

    A phase that only some steps have, as after a warm-up, takes no time in the others.
    """
    means: list[float] = []
    for step in like.steps:
        if curve.first <= step <= curve.steps[-1]:
            means.append(curve.means[bisect_left(curve.steps, step)])
        else:
            means.append(0)
    return Curve(first=like.first, steps=like.steps, means=means, lows=means, highs=means)


def _attempts_tab(_: AppContext, run: RunView) -> None:
    attempts = run.status.attempts[::-1]
    if not attempts:
        plain.line("There has been no attempt.", "quiet")
        return
    is_active = run.phase is not None and not run.is_inactive
    plain.table([_attempt_row(attempt, is_open=is_active and attempt is attempts[0]) for attempt in attempts])
    plain.lines(f"Attempt {attempt.number}: {attempt.message}" for attempt in attempts if attempt.message)
    for attempt in attempts:
        if attempt.last_lines:
            plain.line(f"The exception of attempt {attempt.number}", "heading")
            plain.code_block("\n".join(attempt.last_lines))
            break


def _attempt_row(attempt: Attempt, *, is_open: bool) -> dict[str, object]:
    """Returns a row of the table. An attempt that has not ended and is not open ran elsewhere, at an unknown time."""
    end = attempt.ended_at
    if not end and is_open:
        end = datetime.now(UTC)
    return {
        "Attempt": attempt.number,
        "Outcome": attempt.outcome or ("Open" if end else None),
        "Cause": attempt.cause.value if attempt.cause else None,
        "Began": f"{attempt.started_at.astimezone():%Y-%m-%d %H:%M:%S}" if end else None,
        "Took": terminal.duration((end - attempt.started_at).total_seconds()) if end else None,
        "From step": attempt.resumed_from or 0,
        "Node": attempt.node,
    }


def _checkpoints_tab(context: AppContext, run: RunView) -> None:
    stored = None
    if query := checkpoints.listing_query(run.spec, run.status):
        stored = plain.value_or_notice(context.query(run, query), run.waiting_message)
        if not stored:
            return
    rows = [
        {
            "Step": entry.step,
            "Size": None if entry.size is None else terminal.size(entry.size),
            "Reward": entry.reward,
            "Best": entry.best,
            "State": ": ".join(filter(None, [entry.state, entry.damage])),
            "Path": entry.path,
        }
        for entry in checkpoints.to_entries(run.status, stored)
    ]
    if rows:
        plain.table(rows, column_config={"Reward": st.column_config.NumberColumn(format="%.3f")})
    else:
        plain.line("There are no checkpoints.", "quiet")


def _logs_tab(context: AppContext, run: RunView) -> None:
    numbers = [attempt.number for attempt in reversed(run.status.attempts)]
    newest_attempt = numbers[0] if numbers else 1
    selected_attempt = st.selectbox("Attempt", numbers, None, key="attempt", placeholder="The newest", width=200)
    query = ReadTail(attempt=selected_attempt or newest_attempt, size=_LOG_TAIL_BYTES)
    version = None if run.is_inactive else every(2 * POLL_SECONDS)
    tail = plain.value_or_notice(context.query(run, query, version))
    text = tail.text if tail else ""
    if not text and run.status.logs and not selected_attempt:
        text = "\n".join(run.status.logs.tail)
    if not text:
        plain.line("The log is empty." if tail else run.waiting_message, "quiet")
        return
    with st.container(height=460, autoscroll=True, border=False):
        plain.code_block(text)
    if not (tail and tail.whole):
        full_log = f"{run.key}/logs" if is_local_key(run.key) else f"kubectl nrl logs {run.name}"
        plain.line(f"This is the end of the log. For all of it, see {full_log}", "quiet")


def _spec_tab(_: AppContext, run: RunView) -> None:
    plain.code_block(yaml_text.dump(without_secrets(run.spec)), "yaml")


_TABS: dict[str, Callable[[AppContext, RunView], None]] = {
    "Curves": _curves_tab,
    "Time": _time_tab,
    "Attempts": _attempts_tab,
    "Checkpoints": _checkpoints_tab,
    "Samples": samples_tab.draw,
    "Logs": _logs_tab,
    "Spec": _spec_tab,
}
