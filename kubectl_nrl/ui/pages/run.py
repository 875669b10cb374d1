"""The page of one run: its status, and the buttons that act on it."""

from typing import Any, get_args

import streamlit as st

from kubectl_nrl.form import loading
from kubectl_nrl.output import terminal
from kubectl_nrl.ui.context import POLL_SECONDS, AppContext
from kubectl_nrl.ui.pages import plain, run_tabs
from kubectl_nrl.ui.pages.new_run import COPIED_STATE_ID, LAUNCH_NOTES
from kubectl_nrl.ui.pages.routes import RUN_PARAMETER, Routes
from kubectl_nrl.ui.run_view import RunAction, RunView
from nrl_api.errors import UserError
from nrl_api.status import WARNING_TYPES, Phase

_BADGE_COLOURS: dict[Phase | None, Any] = {
    Phase.RUNNING: "blue",
    Phase.SUCCEEDED: "green",
    Phase.FAILED: "red",
    Phase.RECOVERING: "orange",
}
_ACTION_HELP: dict[RunAction, str] = {
    "Stop": "Saves the last finished step, and frees the hardware.",
    "Resume": "Goes on from the newest checkpoint. If this web UI did not start a local run, launch it again instead.",
    "Checkpoint": "Saves the last finished step, while the run goes on.",
}
# These are keys of the session state.
_CHECKPOINT_REQUEST = "asked"  # A run's key, and the `saveAnswer` that it had when a checkpoint was requested.
_ACTION_ERRORS = "refused"  # A run's key, and why the last click on one of its buttons failed.


def page(context: AppContext, routes: Routes) -> None:
    """Shows the run that the URL names, or else goes to the table of runs."""
    if key := st.query_params.get(RUN_PARAMETER):
        _draw_run(context, routes, key)
    else:
        st.switch_page(routes.runs)


@st.fragment(run_every=POLL_SECONDS)
def _draw_run(context: AppContext, routes: Routes, key: str) -> None:
    with st.container(gap="xsmall"):  # However many lines it has, the tabs keep their place, and so their state.
        run = plain.value_or_notice(context.run(key), "Looking for the run…")
        if run:
            _draw_heading(context, routes, run)
            with st.container(horizontal=True, gap="large"):
                with st.container(gap="xxsmall"):
                    _draw_messages(run)
                    _draw_checkpoint_request(run)
                _draw_metrics(run)
    if run:
        run_tabs.draw(context, run)


def _draw_heading(context: AppContext, routes: Routes, run: RunView) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            with st.container(width="content"):
                plain.line(run.name, "title")
            st.badge(run.phase.value if run.phase else "Unknown", color=_BADGE_COLOURS.get(run.phase, "gray"))
        available_actions = run.actions()
        for action in get_args(RunAction):
            st.button(
                action,
                help=_ACTION_HELP[action],
                disabled=action not in available_actions,
                on_click=_perform,
                args=(context, run, action),
            )
        if st.button("Copy to form", disabled=not run.spec):
            _copy_to_form(context, routes, run)


def _copy_to_form(context: AppContext, routes: Routes, run: RunView) -> None:
    folder = context.form_states[context.first_state_id].folder
    try:
        state = loading.from_run({"metadata": run.metadata, "spec": run.spec}, folder)
    except UserError as error:
        st.session_state[_ACTION_ERRORS] = run.key, error.problems
        return
    st.session_state[COPIED_STATE_ID] = context.add_form_state(state)
    st.switch_page(routes.new_run)


def _perform(context: AppContext, run: RunView, action: RunAction) -> None:
    st.session_state.pop(_ACTION_ERRORS, None)
    st.session_state.pop(_CHECKPOINT_REQUEST, None)
    if action == "Checkpoint":
        st.session_state[_CHECKPOINT_REQUEST] = run.key, run.status.save_answer
    try:
        if perform := run.actions().get(action):
            perform()
    except (UserError, OSError) as error:
        st.session_state[_ACTION_ERRORS] = run.key, [str(error)]
        st.session_state.pop(_CHECKPOINT_REQUEST, None)
    context.invalidate_runs()


def _draw_messages(run: RunView) -> None:
    status = run.status
    fallback = "Starting" if run.phase else "The operator has not seen this run yet; is it running?"
    message = status.message or fallback
    plain.line(message, "problem" if run.phase is Phase.FAILED else "")
    plain.lines((problem for problem in status.problems if problem != message), "problem")
    if status.diagnosis:
        plain.line(f"{status.diagnosis.cause} {status.diagnosis.remedy}", "warning")
    for condition in status.conditions:
        if condition.type in WARNING_TYPES and condition.status == "True":
            plain.line(condition.message, "warning")
    for pause in status.paused:
        plain.line(f"{pause.who} is paused at {pause.where}; attach with kubectl nrl debug", "warning")
    plain.lines(_session_lines(_ACTION_ERRORS, run), "problem")
    if not status.progress:
        plain.lines(_session_lines(LAUNCH_NOTES, run), "quiet")


def _session_lines(session_key: str, run: RunView) -> list[str]:
    """Returns the lines that the session state holds under a key, if they are about this run."""
    run_key, lines = st.session_state.get(session_key, (None, []))
    return list(lines) if run_key == run.key else []


def _draw_checkpoint_request(run: RunView) -> None:
    """Says how the checkpoint that this session requested is going."""
    run_key, earlier_response = st.session_state.get(_CHECKPOINT_REQUEST, (None, None))
    if run_key != run.key or run.phase is not Phase.RUNNING:
        return
    response = run.status.save_answer
    if not response or response == earlier_response:
        plain.line("Asked for a checkpoint…", "quiet")
    elif response.error:
        plain.line(f"Could not save: {response.error}", "problem")
    else:
        plain.line(f"Saved step {response.step}.", "good")


def _draw_metrics(run: RunView) -> None:
    progress = run.status.progress
    if not progress or run.spec.get("mode") == "evaluate":
        return
    metrics = progress.metrics
    usage = run.status.usage
    main_metric = "reward" if "reward" in metrics else "loss"
    texts = {"Step": f"{progress.step:,}"}
    if progress.total_steps:
        texts["Step"] += f" of {progress.total_steps:,}"
    if main_metric in metrics:
        texts[main_metric.capitalize()] = f"{metrics[main_metric]:.3f}"
    if "stepSeconds" in metrics:
        texts["A step takes"] = f"{metrics['stepSeconds']:.1f} s"
    if progress.seconds_left and not run.is_inactive:
        texts["Time left"] = terminal.duration(progress.seconds_left)
    if usage and usage.gpu_hours:
        texts["GPU-hours"] = f"{usage.gpu_hours:.2f}"
    if usage and usage.goodput:
        texts["Goodput"] = f"{usage.goodput:.0%}"
    for label, text in texts.items():
        st.metric(label, text, width="content")
