"""The ways from one page to another."""

from typing import NamedTuple, NoReturn

import streamlit as st
from streamlit.navigation.page import StreamlitPage

RUN = "run"  # The parameter of an address that names a run.


class Routes(NamedTuple):
    build: StreamlitPage
    runs: StreamlitPage
    compare: StreamlitPage
    run: StreamlitPage

    def open(self, key: str) -> NoReturn:
        st.switch_page(self.run, query_params={RUN: key})

    def overlay(self, keys: list[str]) -> NoReturn:
        st.switch_page(self.compare, query_params={RUN: keys})
