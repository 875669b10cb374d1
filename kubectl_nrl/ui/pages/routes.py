"""Navigation from one page to another."""

from typing import NamedTuple, NoReturn

import streamlit as st
from streamlit.navigation.page import StreamlitPage

RUN_PARAMETER = "run"  # This query parameter of a URL holds a run's key.


class Routes(NamedTuple):
    """The pages, in the order of the navigation bar."""

    new_run: StreamlitPage
    runs: StreamlitPage
    compare: StreamlitPage
    run: StreamlitPage

    def open_run(self, key: str) -> NoReturn:
        st.switch_page(self.run, query_params={RUN_PARAMETER: key})

    def open_comparison(self, keys: list[str]) -> NoReturn:
        st.switch_page(self.compare, query_params={RUN_PARAMETER: keys})
