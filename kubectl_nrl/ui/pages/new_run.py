"""The page that hosts the form. The form itself runs in the browser; see `form_api`."""

import streamlit as st

from kubectl_nrl.form import layout
from kubectl_nrl.manifest.reading import MAX_BYTES
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.form_api import STATIC_FOLDER
from kubectl_nrl.ui.pages.routes import Routes

# These are keys of the session state.
LAUNCH_NOTES = "remarks"  # A run's key, and the notes that its launch printed.
COPIED_STATE_ID = "copied"  # The id of the form state that "Copy to form" made last.

_BOOTSTRAP_SCRIPT = """
export default function (component) {
  import(`${location.origin}${component.data.api}/static/main.js`)
    .then((main) => main.mount(component))
    .catch((error) => component.parentElement.append(`The form did not load (${error.message}); reload the page.`));
}
"""


def page(context: AppContext, routes: Routes) -> None:
    """Mounts the form, and opens a run's page once the form has launched it."""
    css = (STATIC_FOLDER / "form.css").read_text(encoding="utf-8")
    form = st.components.v2.component("nrl_form", js=_BOOTSTRAP_SCRIPT, css=css, isolate_styles=False)
    settings = {
        "api": f"/{st.get_option('server.baseUrlPath')}/form",
        "firstStateId": context.first_state_id,
        "copiedStateId": st.session_state.get(COPIED_STATE_ID),
        "tabs": list(layout.tabs()),
        "maxUploadBytes": MAX_BYTES,
    }
    launched = form(key="form", data=settings, on_launched_change=lambda: None).launched
    if launched:
        st.session_state[LAUNCH_NOTES] = launched["key"], launched["remarks"]
        routes.open_run(launched["key"])
