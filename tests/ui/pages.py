"""The pages, run by Streamlit's own test harness."""

import html
import re

from streamlit.testing.v1 import AppTest

from kubectl_nrl.form import essentials, loading
from kubectl_nrl.form.fields import Field, Kind
from kubectl_nrl.kubectl import Kubectl
from kubectl_nrl.ui.desk import Desk
from kubectl_nrl.ui.pages import build
from nrl_api import yaml_text

KINDS = ("text_input", "text_area", "selectbox", "checkbox", "toggle", "button")


def _script(desk, name):
    import streamlit as st

    from kubectl_nrl.ui.pages import build, compare, run, runs

    class Routes:
        build = "http://127.0.0.1/"

        def open(self, key):
            st.session_state["opened"] = key

    if name == "compare":
        compare.page(desk)
    else:
        {"build": build, "runs": runs, "run": run}[name].page(desk, Routes())


class Pages:
    def __init__(self, folder, name="build", file=None, **query):
        first = loading.from_file(file) if file else essentials.starter(folder)
        self.desk = Desk(Kubectl(), first, folder / "runs")
        self.app = AppTest.from_function(_script, args=(self.desk, name), default_timeout=120)
        self.app.query_params.update(query)
        self._state = {}
        self.draw()

    def draw(self, **state):
        """`state` chooses the mode and the tabs."""
        self._state |= state
        for key, value in self._state.items():
            self.app.session_state[key] = value
        self.app.run()
        assert not self.app.exception, self.app.exception[0].stack_trace
        return self

    @property
    def fields(self):
        """The widgets of the form, by their fields' paths."""
        widgets = (each for kind in KINDS for each in self.app.get(kind))
        return {each.key.partition("@")[0]: each for each in widgets if "@" in (each.key or "")}

    def tabs(self):
        for tab in build.tabs():
            yield self.draw(mode="Expert", tab=tab)

    def all_fields(self):
        return {path for page in self.tabs() for path in page.fields}

    def set(self, path, value):
        widget = self.fields[path]
        if widget.type == "selectbox" and value is not None and value not in widget.options:
            assert widget.proto.accept_new_options
            widget.options.append(value)
        widget.set_value(value)
        return self.draw()

    def click(self, name):
        (self.fields.get(name) or self.button(name)).click()
        return self.draw()

    def button(self, label):
        return next(each for each in self.app.button if each.label == label)

    def type_in(self, field, value):
        """As a user would: switches sections on, adds items, and types."""
        if field.kind is Kind.LIST:
            for index, item in enumerate(value):
                self.click(field.path).type_in(field / index, item)
        elif field.kind is Kind.SECTION:
            if field.optional:
                self.set(field.path, True)
            for key, item in value.items():
                self.type_in(Field((*field.place, key)), item)
        else:
            self.set(field.path, value if field.kind is Kind.SWITCH else field.text(value))

    @property
    def manifest(self):
        return yaml_text.parse(self.app.code[-1].value, "the page")[0].value

    def lines(self, tone=None, within=None):
        found = (
            re.fullmatch(r'(?s)<p class="nrl (\w*)">(.*)</p>', each.proto.body)
            for each in (within or self.app).get("html")
        )
        return [html.unescape(each[2]) for each in found if each and tone in (None, each[1])]

    def faults_beside(self, path):
        def holder(block):
            children = getattr(block, "children", {}).values()
            if any((getattr(each, "key", None) or "").startswith(f"{path}@") for each in children):
                return block
            return next((found for each in children if (found := holder(each)) is not None), None)

        return self.lines("fault", holder(self.app.main))
