"""One run: how it stands, and the buttons that act on it."""

from typing import Any, get_args

import streamlit as st

from kubectl_nrl.form import loading
from kubectl_nrl.output import terminal
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import plain, run_tabs
from kubectl_nrl.ui.pages.build import COPIED, REMARKS
from kubectl_nrl.ui.pages.routes import RUN, Routes
from kubectl_nrl.ui.run_view import RunAction, RunView
from nrl_api.errors import UserError
from nrl_api.status import WARNING_TYPES, Phase

_COLOURS: dict[Phase | None, Any] = {
    Phase.RUNNING: "blue",
    Phase.SUCCEEDED: "green",
    Phase.FAILED: "red",
    Phase.RECOVERING: "orange",
}
_HELP: dict[RunAction, str] = {
    "Stop": "Saves the last finished step, and frees the hardware.",
    "Resume": "Goes on from the newest checkpoint. If this page did not start a local run, launch it again instead.",
    "Checkpoint": "Saves the last finished step, while the run goes on.",
}
_ASKED = "asked"  # In the session: a run's key, the answer that it had when a checkpoint was asked for.
_REFUSED = "refused"


def page(context: AppContext, routes: Routes) -> None:
    if key := st.query_params.get(RUN):
        _live(context, routes, key)
    else:
        st.switch_page(routes.runs)


@st.fragment(run_every=POLL_SECONDS)
def _live(context: AppContext, routes: Routes, key: str) -> None:
    with st.container(gap="xsmall"):  # However many lines it has, the tabs keep their place, and so their state.
        if run := plain.value_of(context.run(key), "Looking for the run…"):
            _heading(context, routes, run)
            with st.container(horizontal=True, gap="large"):
                with st.container(gap="xxsmall"):
                    _news(run)
                _figures(run)
    if run:
        run_tabs.draw(context, run)


def _heading(context: AppContext, routes: Routes, run: RunView) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            with st.container(width="content"):
                plain.line(run.name, "title")
            st.badge(run.phase.value if run.phase else "Unknown", color=_COLOURS.get(run.phase, "gray"))
        possible = run.actions()
        for action in get_args(RunAction):
            st.button(
                action, help=_HELP[action], disabled=action not in possible, on_click=_act, args=(context, run, action)
            )
        if st.button("Copy to form", disabled=not run.spec):
            try:
                folder = context.sheets[context.first_id].folder
                sheet = loading.from_run({"metadata": run.metadata, "spec": run.spec}, folder)
                st.session_state[COPIED] = context.add_sheet(sheet)
                st.switch_page(routes.build)
            except UserError as error:
                st.session_state[_REFUSED] = run.key, error.problems


def _act(context: AppContext, run: RunView, action: RunAction) -> None:
    st.session_state.pop(_REFUSED, None)
    st.session_state[_ASKED] = (run.key, run.status.save_answer) if action == "Checkpoint" else (None, None)
    try:
        if act := run.actions().get(action):
            act()
    except (UserError, OSError) as error:
        st.session_state[_REFUSED] = (run.key, [str(error)])
        st.session_state[_ASKED] = (None, None)
    context.changed()


def _news(run: RunView) -> None:
    status = run.status
    message = status.message or ("Starting" if run.phase else "The operator has not seen this run yet; is it running?")
    plain.line(message, "problem" if run.phase is Phase.FAILED else "")
    plain.lines((each for each in status.problems if each != message), "problem")
    if status.diagnosis:
        plain.line(f"{status.diagnosis.cause} {status.diagnosis.remedy}", "warning")
    plain.lines(
        (each.message for each in status.conditions if each.type in WARNING_TYPES and each.status == "True"), "warning"
    )
    plain.lines(
        (f"{each.who} is paused at {each.where}; attach with kubectl nrl debug" for each in status.paused), "warning"
    )
    plain.lines(_noted(_REFUSED, run) or (), "problem")
    if not status.progress:
        plain.lines(_noted(REMARKS, run) or (), "quiet")
    asked_of, before = st.session_state.get(_ASKED, (None, None))
    if asked_of == run.key and run.phase is Phase.RUNNING:
        if not (answer := status.save_answer) or answer == before:
            plain.line("Asked for a checkpoint…", "quiet")
        elif answer.error:
            plain.line(f"Could not save: {answer.error}", "problem")
        else:
            plain.line(f"Saved step {answer.step}.", "good")


def _noted(kind: str, run: RunView) -> Any:
    key, note = st.session_state.get(kind, (None, None))
    return note if key == run.key else None


def _figures(run: RunView) -> None:
    if not (progress := run.status.progress) or run.spec.get("mode") == "evaluate":
        return
    metrics = progress.metrics
    usage = run.status.usage
    main = "reward" if "reward" in metrics else "loss"
    figures = {
        "Step": f"{progress.step:,}" + (f" of {progress.total_steps:,}" if progress.total_steps else ""),
        main.capitalize(): main in metrics and f"{metrics[main]:.3f}",
        "A step takes": "stepSeconds" in metrics and f"{metrics['stepSeconds']:.1f} s",
        "Time left": not run.at_rest and progress.seconds_left and terminal.duration(progress.seconds_left),
        "GPU-hours": usage and usage.gpu_hours and f"{usage.gpu_hours:.2f}",
        "Goodput": usage and usage.goodput and f"{usage.goodput:.0%}",
    }
    for label, figure in figures.items():
        if figure:
            st.metric(label, figure, width="content")
