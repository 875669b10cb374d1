"""The tab of a run's page that shows a few completions of a step, or searches all of them."""

import streamlit as st

from kubectl_nrl.output import completions
from kubectl_nrl.output.completions import TitledText
from kubectl_nrl.storage import rollouts
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.pages import plain
from kubectl_nrl.ui.run_view import RunView
from nrl_api.errors import UserError
from nrl_operator.transfer.queries import FindRollouts, ReadSamples
from nrl_operator.transfer.rollout_search import Order

_ORDERS: dict[str, Order] = {"The newest": "newest", "The best": "best", "The worst": "worst"}


def draw(context: AppContext, run: RunView) -> None:
    try:
        completions.require_samples(run.name, run.spec)
    except UserError as error:
        plain.line(str(error), "quiet")
        return
    with st.container(horizontal=True, vertical_alignment="bottom"):
        order = st.selectbox("Show", list(_ORDERS), None, key="order", placeholder="A few", width=150)
        step = st.number_input("Step", 0, 10**9, None, key="step", placeholder="Any", width=130)
        row = st.number_input("Row of the data", 0, 10**12, None, key="row", placeholder="Any", width=130)
        source = st.text_input("Source", key="source", placeholder="Any", width=130)
        search = st.text_input("With the text", key="search", width=260)
        evaluation = st.checkbox("Of evaluations", key="evaluation")
    if not (order or source or search or evaluation or row is not None or run.spec.get("mode") == "evaluate"):
        _draw_step(context, run, step)
        return
    query = rollouts.query_for(
        run.spec,
        order=_ORDERS[order] if order else "newest",
        search=search or None,
        row=row,
        source=source or None,
        evaluation=evaluation,
        step=step,
    )
    _draw_found(context, run, query)


def _draw_step(context: AppContext, run: RunView, step: int | None) -> None:
    samples = plain.value_or_notice(context.query(run, ReadSamples(step=step)), run.waiting_message)
    if not samples:
        return
    if not samples.lines:
        if samples.span:
            plain.line("Choose a step from {} to {}.".format(*samples.span), "quiet")
        else:
            plain.line("No step with completions has finished.", "quiet")
        return
    try:
        groups = completions.by_prompt(run.name, samples)
    except UserError as error:
        plain.line(str(error).replace("--step", "step"), "problem")
        return
    plain.line(f"Step {samples.step}", "heading")
    _draw_groups(groups)


def _draw_found(context: AppContext, run: RunView, query: FindRollouts) -> None:
    found = plain.value_or_notice(context.query(run, query), run.waiting_message)
    if not found:
        return
    if not found.rows:
        plain.line(rollouts.why_none(run.name, run.spec, query, found), "quiet")
        return
    _draw_groups(completions.of_rollouts(rollouts.rows_to_show(query, found)))
    if found.has_more:
        plain.line(f"More than these {len(found.rows)} match. kubectl nrl samples --limit shows more.", "quiet")


def _draw_groups(groups: list[list[TitledText]]) -> None:
    with st.grid(2, min_column_width=400):
        for group in groups:
            with st.container(border=True, gap="xxsmall"):
                for title, text in group:
                    plain.line(title, "quiet")
                    plain.line(text or " ", "passage")
