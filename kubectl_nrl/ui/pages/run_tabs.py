"""The tabs of a run's page. Only the open one reads anything."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime
from statistics import fmean

import streamlit as st

from kubectl_nrl.output import completions, results, terminal
from kubectl_nrl.storage import checkpoints
from kubectl_nrl.ui.background import every
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import charts, plain
from kubectl_nrl.ui.run_view import RunView
from nrl_api.errors import UserError
from nrl_api.protocol.progress import step_phases
from nrl_api.redaction.secret_names import without_secrets
from nrl_api.schema import yaml_text
from nrl_operator.transfer.curves import Curve
from nrl_operator.transfer.queries import ReadCurves, ReadSamples, ReadTail, RunCurves

_LOG_BYTES = 2**16
_PART = "reward/"


def draw(context: AppContext, run: RunView) -> None:
    for tab, fill in zip(st.tabs(list(_TABS), key="view", on_change="rerun"), _TABS.values(), strict=True):
        if tab.open:
            with tab:
                fill(context, run)


def _waiting(run: RunView) -> str:
    return "Reading the run's storage…" if run.has_files else "The run has not begun yet."


def _measures(context: AppContext, run: RunView) -> RunCurves | None:
    with st.container():
        found = plain.value_of(context.ask(run, ReadCurves()), _waiting(run))
        if found and not (found.metrics.by_name or found.evaluations.by_name):
            plain.line("No step has finished.", "quiet")
            return None
    return found


def _curves(context: AppContext, run: RunView) -> None:
    meanwhile = st.empty()
    if not context.knows(run, ReadCurves()):
        with meanwhile.container():
            _from_the_status(run)
    if not (found := _measures(context, run)):
        return
    meanwhile.empty()
    metrics = found.metrics.by_name
    evaluations = found.evaluations.by_name
    main = {title: {title: metrics[name]} for name, title in charts.MAIN.items() if name in metrics}
    parts = {name.removeprefix(_PART): curve for name, curve in metrics.items() if name.startswith(_PART)}
    drawn = {"Reward": main.get("Reward", {}), "Reward's parts": parts} | main
    for held_out, curves in results.by_set(evaluations).items():
        drawn[f"Evaluation on {held_out}"] = {name: curve for name, curve in curves.items() if results.is_main(name)}
    place = st.container()
    everything = metrics | evaluations
    others = sorted(name for name in everything if name not in charts.MAIN)
    chosen = st.multiselect("More metrics", others, key="more", placeholder="Choose", persist_state="session")
    with place:
        charts.panels(drawn | {name: {name: everything[name]} for name in chosen if name in everything})
    charts.caveats(found.metrics)


def _from_the_status(run: RunView) -> None:
    """Until the storage answers, and for a user who may not read it."""
    if (progress := run.status.progress) and (values := progress.curve):
        steps = [progress.step * (at + 1) // len(values) for at in range(len(values))]
        title = charts.MAIN.get(progress.curve_of or "reward", "Reward")
        charts.panels({title: {title: Curve(first=1, steps=steps, means=values, lows=values, highs=values)}})


def _time(context: AppContext, run: RunView) -> None:
    if not (found := _measures(context, run)):
        return
    timed = step_phases(found.metrics.by_name)
    whole = found.metrics.by_name.get("stepSeconds")
    if not whole or not timed:
        plain.line("This run does not say where the time of a step goes.", "quiet")
        return
    phases = {name: _at_the_steps_of(whole, curve) for name, curve in timed.items()}
    means = {name: fmean(curve.means) for name, curve in phases.items()}
    total = sum(means.values()) or 1
    chart, table = st.columns([2, 1])
    with chart:
        charts.stack(phases)
    with table:
        rows = [{"Phase": name, "Seconds": mean, "Share": 100 * mean / total} for name, mean in means.items()]
        columns = {
            "Seconds": st.column_config.NumberColumn(format="%.2f"),
            "Share": plain.PERCENT,
        }
        plain.table(sorted(rows, key=lambda row: -means[str(row["Phase"])]), column_config=columns)
        st.caption("The mean of all steps.")


def _at_the_steps_of(whole: Curve, part: Curve) -> Curve:
    """To be stacked. A phase that only some steps have, as after a warm-up, takes no time in the others."""
    means = [
        part.means[min(bisect_left(part.steps, step), len(part.steps) - 1)]
        if part.first <= step <= part.steps[-1]
        else 0
        for step in whole.steps
    ]
    return Curve(first=whole.first, steps=whole.steps, means=means, lows=means, highs=means)


def _attempts(_: AppContext, run: RunView) -> None:
    attempts = run.status.attempts[::-1]
    now = datetime.now(UTC)
    if not attempts:
        plain.line("There has been no attempt.", "quiet")
        return
    rows = []
    for each in attempts:
        end = each.ended_at or (now if run.phase and each is attempts[0] and not run.at_rest else None)
        rows.append(
            {
                "Attempt": each.number,
                "Outcome": each.outcome or ("Open" if end else None),
                "Cause": each.cause and each.cause.value,
                "Began": f"{each.started_at.astimezone():%Y-%m-%d %H:%M:%S}" if end else None,
                "Took": end and terminal.duration((end - each.started_at).total_seconds()),
                "From step": each.resumed_from or 0,
                "Node": each.node,
            }
        )
    plain.table(rows)
    plain.lines(f"Attempt {each.number}: {each.message}" for each in attempts if each.message)
    if failed := next((each for each in attempts if each.last_lines), None):
        plain.line(f"The exception of attempt {failed.number}", "heading")
        plain.block("\n".join(failed.last_lines or ()))


def _checkpoints(context: AppContext, run: RunView) -> None:
    question = checkpoints.listing_query(run.spec, run.status)
    stored = plain.value_of(context.ask(run, question), _waiting(run)) if question else None
    if question and not stored:
        return
    rows = [
        {
            "Step": each.step,
            "Size": None if each.size is None else terminal.size(each.size),
            "Reward": each.reward,
            "Best": each.best,
            "State": ": ".join(filter(None, [each.state, each.damage])),
            "Path": each.path,
        }
        for each in checkpoints.to_entries(run.status, stored)
    ]
    if rows:
        plain.table(rows, column_config={"Reward": st.column_config.NumberColumn(format="%.3f")})
    else:
        plain.line("There are no checkpoints.", "quiet")


def _samples(context: AppContext, run: RunView) -> None:
    try:
        completions.require_samples(run.name, run.spec)
    except UserError as error:
        plain.line(str(error), "quiet")
        return
    step = st.number_input("Step", 1, 10**9, None, key="step", placeholder="The newest", width=200)
    if not (found := plain.value_of(context.ask(run, ReadSamples(step=step)), _waiting(run))):
        return
    if not found.lines:
        span = (
            "Choose a step from {} to {}.".format(*found.span) if found.span else "No step with replies has finished."
        )
        plain.line(span, "quiet")
        return
    try:
        groups = completions.by_prompt(run.name, found)
    except UserError as error:
        plain.line(str(error).replace("--step", "step"), "problem")
        return
    plain.line(f"Step {found.step}", "heading")
    with st.grid(2, min_column_width=400):
        for pieces in groups:
            with st.container(border=True, gap="xxsmall"):
                for title, text in pieces:
                    plain.line(title, "quiet")
                    plain.line(text or " ", "passage")


def _logs(context: AppContext, run: RunView) -> None:
    numbers = [each.number for each in reversed(run.status.attempts)]
    chosen = st.selectbox("Attempt", numbers, None, key="attempt", placeholder="The newest", width=200)
    question = ReadTail(attempt=chosen or next(iter(numbers), 1), size=_LOG_BYTES)
    tail = plain.value_of(context.ask(run, question, None if run.at_rest else every(2 * POLL_SECONDS)))
    reported = run.status.logs.tail if run.status.logs and not chosen else []
    if not (text := tail.text if tail and tail.text else "\n".join(reported)):
        plain.line("The log is empty." if tail else _waiting(run), "quiet")
        return
    with st.container(height=460, autoscroll=True, border=False):
        plain.block(text)
    if not (tail and tail.whole):
        whole = f"{run.key}/logs" if run.key.startswith("/") else f"kubectl nrl logs {run.name}"
        plain.line(f"This is the end of the log. For all of it, see {whole}", "quiet")


def _spec(_: AppContext, run: RunView) -> None:
    plain.block(yaml_text.dump(without_secrets(run.spec)), "yaml")


_TABS: dict[str, Callable[[AppContext, RunView], None]] = {
    "Curves": _curves,
    "Time": _time,
    "Attempts": _attempts,
    "Checkpoints": _checkpoints,
    "Samples": _samples,
    "Logs": _logs,
    "Spec": _spec,
}
