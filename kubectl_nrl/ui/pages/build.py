"""The page of the form. The form itself runs in the browser; see `form_api`."""

import streamlit as st

from kubectl_nrl.form import layout
from kubectl_nrl.manifest.reading import MAX_BYTES
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.form_api import STATIC
from kubectl_nrl.ui.pages.routes import Routes

REMARKS = "remarks"  # In the session: a run's key, and what its launch had to say.
COPIED = "copied"  # In the session: the id of the sheet that Copy to form made last.
_BOOTSTRAP = """
export default function (component) {
  import(`${location.origin}${component.data.api}/static/main.js`)
    .then((main) => main.mount(component))
    .catch((error) => component.parentElement.append(`The form did not load (${error.message}); reload the page.`));
}
"""


def page(context: AppContext, routes: Routes) -> None:
    css = (STATIC / "form.css").read_text(encoding="utf-8")
    form = st.components.v2.component("nrl_form", js=_BOOTSTRAP, css=css, isolate_styles=False)
    settings = {
        "api": f"/{st.get_option('server.baseUrlPath')}/form",
        "firstSheet": context.first_id,
        "copiedSheet": st.session_state.get(COPIED),
        "tabs": list(layout.tabs()),
        "maxUploadBytes": MAX_BYTES,
    }
    if launched := form(key="form", data=settings, on_launched_change=lambda: None).launched:
        st.session_state[REMARKS] = launched["key"], launched["remarks"]
        routes.open(launched["key"])
