"""The frame around the pages."""

from functools import partial

import streamlit as st

from kubectl_nrl.ui.background import unexpected
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.pages import build, compare, plain, run, runs
from kubectl_nrl.ui.pages.routes import Routes


def draw(context: AppContext) -> None:
    st.set_page_config(layout="wide", page_icon="📈")
    routes = Routes(
        build=st.Page(lambda: build.page(context, routes), title="New run", url_path="new", default=True),
        runs=st.Page(lambda: runs.page(context, routes), title="Runs", url_path="runs"),
        compare=st.Page(partial(compare.page, context), title="Compare", url_path="compare"),
        run=st.Page(lambda: run.page(context, routes), title="Run", url_path="run", visibility="hidden"),
    )
    page = st.navigation(list(routes), position="top")
    plain.style()
    page.run()


def show_error(error: Exception) -> bool:
    """Takes the place of Streamlit's own message, which speaks of its cloud."""
    plain.line(unexpected(error), "problem")
    return True
