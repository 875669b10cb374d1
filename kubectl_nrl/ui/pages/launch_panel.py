"""What the form amounts to: its manifest, its size, its rows, and the ways to start it."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from kubectl_nrl.doctor.finding import Finding, Verdict, counted
from kubectl_nrl.form.offers import Offers
from kubectl_nrl.form.sheet import Result, Sheet
from kubectl_nrl.ui.background import Latest
from kubectl_nrl.ui.command import Command
from kubectl_nrl.ui.desk import Desk
from kubectl_nrl.ui.local_runs import is_run
from kubectl_nrl.ui.pages import plain
from kubectl_nrl.ui.pages.routes import Routes
from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun

REMARKS = "remarks"  # In the session: a run's key, and what its launch had to say.
_TONES: dict[Verdict, plain.Tone] = {Verdict.PROBLEM: "fault", Verdict.WARNING: "warning", Verdict.UNKNOWN: "quiet"}


def draw(
    desk: Desk, routes: Routes, sheet: Sheet, result: Result, namespace: str | None, offers: Latest[Offers]
) -> None:
    run, name = result.run, result.run.metadata.name if result.run else "run"
    ready = offers.value and not result.faults
    with st.container(horizontal=True, gap="xsmall"):
        on_cluster = st.button("Launch", type="primary", disabled=not ready)
        here = st.button("Launch locally", disabled=not run)
        st.download_button("Download", result.yaml, f"{name}.yaml", "application/yaml", on_click="ignore")
    # A fragment must keep its place. If it moved, its timer would go on drawing over what is there now.
    with st.container(gap="xsmall"):
        if ready and on_cluster:
            _launch(routes, partial(desk.launch, result.yaml, sheet.folder))
        if run and here:
            _launch(routes, partial(desk.local.launch, name, result.yaml, sheet.folder))
        plain.lines(map(str, result.faults), "fault")
        if run:
            plain.line(_size(run), "heading")
    _cluster(desk, run, namespace, offers)
    plain.block(result.yaml, "yaml")
    plain.line(f"Relative paths and your own code start from {sheet.folder}", "quiet")
    if run and is_run(desk.local.home / name):
        plain.line(f"{desk.local.home / name} holds a run, which a local launch would resume.", "warning")


def _launch(routes: Routes, start: Callable[[], tuple[str, list[str]]]) -> None:
    try:
        with st.spinner("Launching"):
            key, _ = st.session_state[REMARKS] = start()
    except UserError as error:
        plain.lines(error.problems, "problem")
    else:
        routes.open(key)


def _size(run: RLRun) -> str:
    cluster = run.spec.cluster
    roles = [f"{each.replicas} × {each.gpus} {role}" for role, each in cluster.workers.items() if each.gpus]
    return f"It takes {counted(cluster.gpus, 'GPU')} ({', '.join(roles)})" if roles else "It takes no GPU, only CPUs"


@st.fragment(run_every=1)
def _cluster(desk: Desk, run: RLRun | None, namespace: str | None, shown: Latest[Offers]) -> None:
    if (offers := desk.offers(namespace)).value != shown.value:
        st.rerun()  # For the form to offer them.
    if not offers.value:
        why = f"No cluster, but you can download the run or launch it locally: {offers.error}"
        plain.line(why if offers.error else "Looking for a cluster…", "quiet")
    elif run and (findings := plain.value_of(desk.fit(run), "Checking whether it fits…")) is not None:
        with st.container(gap="xxsmall"):
            _fit(findings, offers.value.namespace)


def _fit(findings: list[Finding], namespace: str) -> None:
    verdicts = {each.verdict for each in findings}
    if Verdict.PROBLEM in verdicts:
        plain.line(f"It would not start in the namespace {namespace}:", "problem")
    elif verdicts <= {Verdict.OK}:
        plain.line(f"It should fit in the namespace {namespace} now.", "good")
    else:
        plain.line(f"It may fit in the namespace {namespace}:")
    for verdict, tone in _TONES.items():
        for each in (each for each in findings if each.verdict is verdict):
            opening = "Cannot tell: " * (verdict is Verdict.UNKNOWN)
            plain.line(opening + "; ".join(filter(None, [each.message, each.fix])), tone)


def data_preview(desk: Desk, sheet: Sheet, result: Result) -> None:
    spec = result.document["spec"]
    subject = [sheet.folder, *map(spec.get, ("model", "data", "mode")), spec.get("algorithm", {}).get("name")]
    if st.button("Preview the data", disabled=not result.run, help="Shows rows as the model will see them."):
        try:
            st.session_state["preview"] = subject, desk.preview(result.yaml, sheet.folder)
        except UserError as error:
            plain.lines(error.problems, "problem")
            return
    then, command = st.session_state.get("preview", (None, None))
    if then == subject:
        st.fragment(_rows, run_every=1 if command.running else None)(command, command.running)


def _rows(command: Command, was_running: bool) -> None:
    if was_running and not command.running:
        st.rerun()  # To stop looking.
    if output := command.output:
        plain.block(output)
    if command.running:
        plain.line("Reading the data…", "quiet")
    plain.lines(command.problems, "problem")
