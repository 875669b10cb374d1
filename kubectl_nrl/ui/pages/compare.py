"""Several runs: their curves laid over each other, and how their specs differ."""

import streamlit as st

from kubectl_nrl.manifest import differences
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import charts, plain
from kubectl_nrl.ui.pages.routes import RUN
from kubectl_nrl.ui.run_view import RunView
from nrl_operator.transfer.curves import Curve
from nrl_operator.transfer.queries import ReadCurves

MOST = 8


@st.fragment(run_every=2 * POLL_SECONDS)
def page(context: AppContext) -> None:
    known = {run.key: run for each in (context.cluster_runs(), context.local_runs()) for run in each.value or ()}
    wanted = list(dict.fromkeys(st.query_params.get_all(RUN)))[:MOST]
    options = list(dict.fromkeys([*wanted, *known]))
    # A value that is set through the session state is sent only once, and a slow browser may miss that drawing.
    keys = st.multiselect(
        "Runs",
        options,
        default=wanted,
        key="compared",
        max_selections=MOST,
        placeholder="Choose two or more",
        select_all=False,
    )
    if keys != st.query_params.get_all(RUN):
        st.query_params[RUN] = keys
    with st.container():
        runs = _named([run for key in keys if (run := known.get(key) or plain.value_of(context.run(key)))])
        curves = {name: _curves_of(context, name, run) for name, run in runs.items()}
    if not runs:
        return
    metrics = sorted({metric for each in curves.values() for metric in each})
    place = st.container()
    more = st.multiselect("More metrics", [name for name in metrics if name not in charts.MAIN], key="more compared")
    titles = charts.MAIN | {name: name for name in metrics if name in more or _is_headline(name)}
    with place:
        drawn = {
            title: {name: each[metric] for name, each in curves.items() if metric in each}
            for metric, title in titles.items()
        }
        charts.panels(drawn, names=list(runs))
    if len(runs) > 1:
        _differences(runs)


def _named(runs: list[RunView]) -> dict[str, RunView]:
    names = [run.name for run in runs]
    return {run.name if names.count(run.name) == 1 else run.key: run for run in runs}


def _curves_of(context: AppContext, name: str, run: RunView) -> dict[str, Curve]:
    waiting = f"Reading the storage of {name}…" if run.has_files else f"{name} has not begun yet."
    if not (found := plain.value_of(context.ask(run, ReadCurves()), waiting)):
        return {}
    charts.caveats(found.metrics, name)
    return found.metrics.by_name | found.evaluations.by_name


def _is_headline(metric: str) -> bool:
    return metric.startswith("eval/") and metric.split("/")[2:] in (["reward"], ["loss"])


def _differences(runs: dict[str, RunView]) -> None:
    st.markdown("**How their specs differ**")
    if found := differences.between([run.spec for run in runs.values()]):
        plain.table(
            [{"Field": path, **dict(zip(runs, values, strict=True))} for path, values in found.items()],
            height="content",
        )
    else:
        st.caption("They do not.")
