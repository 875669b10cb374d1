"""The page that compares runs: their curves laid over each other, and how their specs differ."""

import streamlit as st

from kubectl_nrl.manifest import differences
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import charts, plain
from kubectl_nrl.ui.pages.routes import RUN_PARAMETER
from kubectl_nrl.ui.run_view import RunView
from nrl_operator.transfer.curves import Curve
from nrl_operator.transfer.queries import ReadCurves

MAX_RUNS = 8


@st.fragment(run_every=2 * POLL_SECONDS)
def page(context: AppContext) -> None:
    listings = [context.cluster_runs(), context.local_runs()]
    listed_runs = {run.key: run for listing in listings for run in listing.value or ()}
    keys = _select_runs(list(listed_runs))
    with st.container():
        selected_runs = [listed_runs.get(key) or plain.value_or_notice(context.run(key)) for key in keys]
        runs = _by_label([run for run in selected_runs if run])
        curves_by_run = {label: _read_curves(context, label, run) for label, run in runs.items()}
    if runs:
        _draw_charts(curves_by_run)
    if len(runs) > 1:
        _draw_differences(runs)


def _select_runs(listed_keys: list[str]) -> list[str]:
    """Draws the picker, keeps the URL in step with it, and returns the keys of the selected runs."""
    keys_in_url = list(dict.fromkeys(st.query_params.get_all(RUN_PARAMETER)))[:MAX_RUNS]
    options = list(dict.fromkeys([*keys_in_url, *listed_keys]))
    # A value that is set through the session state is sent only once, and a slow browser may miss that drawing.
    keys = st.multiselect(
        "Runs",
        options,
        default=keys_in_url,
        key="compared",
        max_selections=MAX_RUNS,
        placeholder="Choose two or more",
        select_all=False,
    )
    if keys != st.query_params.get_all(RUN_PARAMETER):
        st.query_params[RUN_PARAMETER] = keys
    return keys


def _by_label(runs: list[RunView]) -> dict[str, RunView]:
    """Labels each run with its name, or with its key if another has the same name."""
    names = [run.name for run in runs]
    return {run.name if names.count(run.name) == 1 else run.key: run for run in runs}


def _read_curves(context: AppContext, label: str, run: RunView) -> dict[str, Curve]:
    waiting_message = f"Reading the storage of {label}…" if run.has_files else f"{label} has not begun yet."
    run_curves = plain.value_or_notice(context.query(run, ReadCurves()), waiting_message)
    if not run_curves:
        return {}
    charts.caveats(run_curves.metrics, label)
    return run_curves.metrics.by_name | run_curves.evaluations.by_name


def _draw_charts(curves_by_run: dict[str, dict[str, Curve]]) -> None:
    metrics = sorted({metric for curves in curves_by_run.values() for metric in curves})
    charts_container = st.container()  # The charts stand above the picker that they depend on.
    other_metrics = [metric for metric in metrics if metric not in charts.MAIN_TITLES]
    selected_metrics = st.multiselect("More metrics", other_metrics, key="more compared")
    extra_titles = {metric: metric for metric in metrics if metric in selected_metrics or _is_headline(metric)}
    curves_by_title = {}
    for metric, title in (charts.MAIN_TITLES | extra_titles).items():
        curves_by_title[title] = {label: curves[metric] for label, curves in curves_by_run.items() if metric in curves}
    with charts_container:
        charts.line_charts(curves_by_title, names=list(curves_by_run))


def _is_headline(metric: str) -> bool:
    """Whether a metric is `eval/SET/reward` or `eval/SET/loss`."""
    return metric.startswith("eval/") and metric.split("/")[2:] in (["reward"], ["loss"])


def _draw_differences(runs: dict[str, RunView]) -> None:
    st.markdown("**How their specs differ**")
    values_by_path = differences.between([run.spec for run in runs.values()])
    if not values_by_path:
        st.caption("They do not.")
        return
    rows = [{"Field": path, **dict(zip(runs, values, strict=True))} for path, values in values_by_path.items()]
    plain.table(rows, height="content")
