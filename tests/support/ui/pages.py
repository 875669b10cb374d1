"""The pages that show runs, run by Streamlit's own test harness."""

import html
import re

from streamlit.testing.v1 import AppTest

from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.form import essentials
from kubectl_nrl.ui.context import AppContext


def _script(context, name):
    import streamlit as st

    from kubectl_nrl.ui.pages import compare, run, runs

    class Routes:
        new_run = "http://127.0.0.1/"

        def open_run(self, key):
            st.session_state["opened"] = key

    if name == "compare":
        compare.page(context)
    else:
        {"runs": runs, "run": run}[name].page(context, Routes())


class Pages:
    def __init__(self, folder, name, **query):
        self.context = AppContext(Kubectl(), essentials.starter_state(folder), folder / "runs")
        self.app = AppTest.from_function(_script, args=(self.context, name), default_timeout=120)
        self.app.query_params.update(query)
        self._state = {}
        self.draw()

    def draw(self, **state):
        """Runs the page again. `state` goes into the session state, and can choose the tab."""
        self._state |= state
        for key, value in self._state.items():
            self.app.session_state[key] = value
        self.app.run()
        assert not self.app.exception, self.app.exception[0].stack_trace
        return self

    def click(self, label):
        next(button for button in self.app.button if button.label == label).click()
        return self.draw()

    def lines(self, tone=None):
        bodies = [element.proto.body for element in self.app.get("html")]
        matches = [re.fullmatch(r'(?s)<p class="nrl (\w*)">(.*)</p>', body) for body in bodies]
        return [html.unescape(match[2]) for match in matches if match and tone in (None, match[1])]
