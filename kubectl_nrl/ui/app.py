"""The Streamlit script: it sets up the navigation, and draws the current page."""

from functools import partial

import streamlit as st

from kubectl_nrl.ui.background import describe_crash
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.pages import compare, new_run, plain, run, runs
from kubectl_nrl.ui.pages.routes import Routes


def draw(context: AppContext) -> None:
    st.set_page_config(layout="wide", page_icon="📈")
    routes = Routes(
        new_run=st.Page(lambda: new_run.page(context, routes), title="New run", url_path="new", default=True),
        runs=st.Page(lambda: runs.page(context, routes), title="Runs", url_path="runs"),
        compare=st.Page(partial(compare.page, context), title="Compare", url_path="compare"),
        run=st.Page(lambda: run.page(context, routes), title="Run", url_path="run", visibility="hidden"),
    )
    page = st.navigation(list(routes), position="top")
    plain.load_styles()
    page.run()


def show_error(error: Exception) -> bool:
    """Shows an uncaught exception in place of Streamlit's own message, which speaks of its cloud."""
    plain.line(describe_crash(error), "problem")
    return True
