"""The form, beside the manifest that it makes."""

from dataclasses import replace
from pathlib import Path

import streamlit as st

from kubectl_nrl.form import essentials, loading
from kubectl_nrl.form.fields import ROOT, SPEC, Field, at
from kubectl_nrl.form.sheet import Sheet
from kubectl_nrl.manifest import Manifest
from kubectl_nrl.ui.desk import Desk
from kubectl_nrl.ui.pages import inputs, launch_panel, plain
from kubectl_nrl.ui.pages.inputs import Inputs
from kubectl_nrl.ui.pages.routes import Routes
from kubectl_nrl.ui.typed_path import typed_path
from nrl_api.errors import UserError

_TABS = {
    "Run": ("mode", "project", "model"),
    "Algorithm": ("algorithm", "warmUp"),
    "Data": ("data", "evaluation"),
    "Rewards": ("rewards", "auxiliaryModels", "workflow"),
    "Training": ("training",),
    "Rollout": ("rollout", "buffer"),
    "Hardware": ("profile", "queue", "priority", "cluster"),
    "Storage": ("storage", "checkpoints", "resumeFrom"),
    "Code": ("image", "entrypoint", "framework", "code", "env", "envFrom", "mounts", "services"),
}
_MODES = ("Beginner", "Expert")


def tabs() -> dict[str, list[Field]]:
    """A field of the spec that has no tab of its own is under More."""
    found = {title: [SPEC / key for key in keys] for title, keys in _TABS.items()}
    rest = [field for field in SPEC.children if not any(field in some for some in found.values())]
    return found | {"Run": [*(ROOT / "metadata").children, *found["Run"]], "More": rest}


def page(desk: Desk, routes: Routes) -> None:
    sheet = inputs.sheet_of(desk.first)
    result = sheet.result()
    namespace = (
        None if any(each.place[0] == "metadata" for each in result.faults) else sheet.get(at("metadata.namespace"))
    )
    offers = desk.offers(namespace)
    if result.run and offers.value:
        result = replace(result, faults=offers.value.obstacles(Manifest(result.run, sheet.folder)))
    form, side = st.columns([2, 1], gap="medium")
    with form:
        with st.container(horizontal=True, horizontal_alignment="distribute"):
            mode = st.segmented_control(
                "Mode",
                _MODES,
                default=_MODES[0],
                required=True,
                key="mode",
                label_visibility="collapsed",
                persist_state="session",
            )
            _loader(sheet)
        with st.container():
            plain.lines(st.session_state.pop("unloadable", ()), "problem")
        with st.container():
            fields = Inputs(sheet, result, offers.value, brief=mode == _MODES[0])
            (_beginner if mode == _MODES[0] else _expert)(fields)
        if result.document.get("spec", {}).get("data") and (mode == _MODES[0] or st.session_state["tab"] == "Data"):
            launch_panel.data_preview(desk, sheet, result)
    with side, st.container(key="manifest", gap="xsmall"):
        launch_panel.draw(desk, routes, sheet, result, namespace, offers)


def _beginner(fields: Inputs) -> None:
    for title, labels in essentials.GROUPS.items():
        if fields.applying(labels):
            with st.container(border=True, gap="xsmall"):
                st.markdown(f"**{title}**")
                fields.draw(labels, labels)


def _expert(fields: Inputs) -> None:
    groups = tabs()
    for tab, some in zip(st.tabs(list(groups), key="tab", on_change="rerun"), groups.values(), strict=True):
        if tab.open:
            with tab:
                fields.draw(some)
                if not fields.applying(some):
                    st.caption("This kind of run has no such settings.")


def _loader(sheet: Sheet) -> None:
    def load(source: str) -> None:
        try:
            if source == "upload" and (file := st.session_state[source]):
                inputs.begin_with(loading.from_file(sheet.folder / Path(file.name).name, file.getvalue()))
            elif source == "path" and (path := st.session_state[source].strip()):
                inputs.begin_with(loading.from_file(typed_path(path)))
                st.session_state[source] = ""
        except UserError as error:
            st.session_state["unloadable"] = error.problems

    with st.popover("Load", icon=":material/folder_open:"):
        st.text_input("The path of a manifest", key="path", on_change=load, args=("path",), placeholder="run.yaml")
        st.file_uploader("Or upload one", key="upload", on_change=load, args=("upload",))
        st.caption("To begin with a run, open it under Runs and press Copy to form.")
