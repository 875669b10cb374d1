"""The page with the table of all runs, on the cluster and on this machine."""

import os
from datetime import UTC, datetime
from pathlib import Path

import streamlit as st

from kubectl_nrl.output import terminal
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import compare, plain
from kubectl_nrl.ui.pages.routes import Routes
from kubectl_nrl.ui.run_view import RunView, is_local_key
from kubectl_nrl.ui.typed_path import parse_typed_path
from nrl_api.errors import UserError
from nrl_api.status import Progress

_COLUMN_CONFIG = {
    "Progress": plain.PERCENT_COLUMN,
    "Reward": st.column_config.NumberColumn(format="%.3f"),
    "Loss": st.column_config.NumberColumn(format="%.3f"),
    "Curve": st.column_config.LineChartColumn(width="small"),
    "Message": st.column_config.TextColumn(width="large"),
}
_HIDDEN_IF_EMPTY = ("Project", "Loss", "Curve")


def page(context: AppContext, routes: Routes) -> None:
    _draw_table(context, routes)
    if path := st.text_input("Open a run directory", placeholder="Its path on this machine", width=480):
        try:
            routes.open_run(str(parse_typed_path(path)))
        except UserError as error:
            plain.lines(error.problems, "problem")


@st.fragment(run_every=POLL_SECONDS)
def _draw_table(context: AppContext, routes: Routes) -> None:
    with st.container():
        cluster_listing = context.cluster_runs()
        local_listing = context.local_runs()
        cluster_runs = plain.value_or_notice(cluster_listing, "Asking the cluster…")
        local_runs = plain.value_or_notice(local_listing)
    runs = sorted([*(cluster_runs or ()), *(local_runs or ())], key=_newest_first)
    if not runs:
        on_cluster = "" if cluster_runs is None else "in this namespace, or "
        plain.line(f"There are no runs {on_cluster}in {context.local.folder}.")
        st.page_link(routes.new_run, label="Build one", icon=":material/add:")
        return

    rows = [_row(run) for run in runs]
    empty_columns = [column for column in _HIDDEN_IF_EMPTY if all(row[column] is None for row in rows)]
    buttons_container = st.container(horizontal=True, vertical_alignment="center")
    # A selection names rows by their numbers, so it must not outlast their order.
    table_key = f"runs-{hash(tuple(run.key for run in runs))}"
    selection = plain.table(
        rows,
        column_order=[column for column in rows[0] if column not in empty_columns],
        column_config=_COLUMN_CONFIG,
        key=table_key,
        on_select="rerun",
        selection_mode=["multi-row", "single-cell"],
    ).selection
    selected_keys = [runs[index].key for index in selection.rows]
    for index, column in selection.cells:
        if column == "Name":
            routes.open_run(runs[index].key)
    with buttons_container:
        if st.button("Compare", disabled=not 2 <= len(selected_keys) <= compare.MAX_RUNS):
            routes.open_comparison(selected_keys)
        st.caption(f"Click a name to open that run, or tick up to {compare.MAX_RUNS} to compare them.")


def _newest_first(run: RunView) -> tuple[float, str]:
    timestamp = run.created_at.timestamp() if run.created_at else 0
    return -timestamp, run.key


def _row(run: RunView) -> dict[str, object]:
    progress = None if run.spec.get("mode") == "evaluate" else run.status.progress
    metrics = progress.metrics if progress else {}
    return {
        "Name": run.name,
        "Where": _location(run),
        "Project": run.spec.get("project"),
        "Phase": run.phase.value if run.phase else None,
        "Step": _format_step(progress) if progress else None,
        "Progress": 100 * progress.step / progress.total_steps if progress and progress.total_steps else None,
        "Reward": metrics.get("reward"),
        "Loss": None if "reward" in metrics else metrics.get("loss"),  # An RL loss says nothing of how a run goes.
        "Curve": progress.curve if progress and len(progress.curve) > 1 else None,
        "Age": terminal.duration((datetime.now(UTC) - run.created_at).total_seconds()) if run.created_at else None,
        "Message": run.status.message,
    }


def _location(run: RunView) -> str:
    """Returns a run's namespace, or its directory, which is relative if it lies below the working directory."""
    if not is_local_key(run.key):
        return str(run.metadata["namespace"])
    return os.path.relpath(run.key) if Path(run.key).is_relative_to(Path.cwd()) else run.key


def _format_step(progress: Progress) -> str:
    if progress.total_steps is None:
        return f"{progress.step:,}"
    return f"{progress.step:,} / {progress.total_steps:,}"
