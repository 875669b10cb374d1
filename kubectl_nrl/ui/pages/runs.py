"""The table of runs."""

import os
from datetime import UTC, datetime
from pathlib import Path

import streamlit as st

from kubectl_nrl.output import terminal
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import compare, plain
from kubectl_nrl.ui.pages.routes import Routes
from kubectl_nrl.ui.run_view import RunView
from kubectl_nrl.ui.typed_path import typed_path
from nrl_api.errors import UserError

_COLUMNS = {
    "Progress": plain.PERCENT,
    "Reward": st.column_config.NumberColumn(format="%.3f"),
    "Loss": st.column_config.NumberColumn(format="%.3f"),
    "Curve": st.column_config.LineChartColumn(width="small"),
    "Message": st.column_config.TextColumn(width="large"),
}
_IF_ANY = ("Project", "Loss", "Curve")


def page(context: AppContext, routes: Routes) -> None:
    _table(context, routes)
    if path := st.text_input("Open a run directory", placeholder="Its path on this machine", width=480):
        try:
            routes.open(str(typed_path(path)))
        except UserError as error:
            plain.lines(error.problems, "problem")


@st.fragment(run_every=POLL_SECONDS)
def _table(context: AppContext, routes: Routes) -> None:
    with st.container():
        on_cluster = context.cluster_runs()
        here = context.local_runs()
        runs = [*(plain.value_of(on_cluster, "Asking the cluster…") or ()), *(plain.value_of(here) or ())]
    if not runs:
        plain.line(
            f"There are no runs {'in this namespace, or ' * (on_cluster.value is not None)}in {context.local.home}."
        )
        st.page_link(routes.build, label="Build one", icon=":material/add:")
        return
    runs.sort(key=lambda run: (-run.created_at.timestamp() if run.created_at else 0, run.key))
    rows = list(map(_row, runs))
    buttons = st.container(horizontal=True, vertical_alignment="center")
    shown = [name for name in rows[0] if name not in _IF_ANY or any(row[name] is not None for row in rows)]
    # A choice is of rows by their numbers, so it must not outlast their order.
    table = f"runs-{hash(tuple(run.key for run in runs))}"
    choice = plain.table(
        rows,
        column_order=shown,
        column_config=_COLUMNS,
        key=table,
        on_select="rerun",
        selection_mode=["multi-row", "single-cell"],
    ).selection
    chosen = [runs[index].key for index in choice.rows]
    for index, column in choice.cells:
        if column == "Name":
            routes.open(runs[index].key)
    with buttons:
        if st.button("Compare", disabled=not 2 <= len(chosen) <= compare.MOST):
            routes.overlay(chosen)
        st.caption(f"Click a name to open that run, or tick up to {compare.MOST} to compare them.")


def _where(run: RunView) -> str:
    if not run.key.startswith("/"):
        return str(run.metadata["namespace"])
    return os.path.relpath(run.key) if Path(run.key).is_relative_to(Path.cwd()) else run.key


def _row(run: RunView) -> dict[str, object]:
    progress = None if run.spec.get("mode") == "evaluate" else run.status.progress
    metrics = progress.metrics if progress else {}
    return {
        "Name": run.name,
        "Where": _where(run),
        "Project": run.spec.get("project"),
        "Phase": run.phase and run.phase.value,
        "Step": progress
        and " / ".join(f"{each:,}" for each in (progress.step, progress.total_steps) if each is not None),
        "Progress": 100 * progress.step / progress.total_steps if progress and progress.total_steps else None,
        "Reward": metrics.get("reward"),
        "Loss": None if "reward" in metrics else metrics.get("loss"),  # That of RL says nothing of how it goes.
        "Curve": progress.curve if progress and len(progress.curve) > 1 else None,
        "Age": run.created_at and terminal.duration((datetime.now(UTC) - run.created_at).total_seconds()),
        "Message": run.status.message,
    }
