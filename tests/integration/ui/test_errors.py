"""No error leaves the web UI blank."""

import asyncio
import json

import pytest
from playwright.sync_api import expect

from kubectl_nrl.ui import form_api
from tests.support.ui.browser import chromium, field, served

# Python imports this at its start. It breaks the table of runs, which is a fragment, and the whole page of the form.
BREAKAGE = """
from kubectl_nrl.form import layout
from kubectl_nrl.ui.context import AppContext

def fail(*_):
    raise RuntimeError("**broken**")

AppContext.local_runs = layout.tabs = fail
"""


def test_a_fault_of_the_forms_server_is_one_line(open_form, no_cluster, monkeypatch, capsys):
    context = open_form().context
    monkeypatch.setattr(form_api, "EditedForm", lambda *_: 1 / 0)
    body = json.dumps({"state_id": context.first_state_id}).encode()
    sent = []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/view", "headers": []}
    asyncio.run(form_api.mount(context, "")(scope, receive, send))
    assert sent[0]["status"] == 500
    problem = "nrl failed with ZeroDivisionError('division by zero'); the terminal has the traceback"
    assert json.loads(sent[1]["body"]) == {"problems": [problem]}
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.slow
def test_a_wrong_address_or_a_script_that_does_not_load_leaves_words(tmp_path):
    with served(tmp_path, PATH="") as address, chromium(address) as page:
        page.goto(f"{address}runs/a/b")
        expect(page.get_by_text("There are no runs")).to_be_visible()
        expect(page.get_by_text("If this stays")).to_be_hidden()
        for scripts, words in {
            "**/static/js/index.*": "If this stays",
            "**/fields.js": "The form did not load",
        }.items():
            page.route(scripts, lambda route: route.abort())
            page.goto(address)
            expect(page.get_by_text(words)).to_be_visible()
            page.unroute(scripts)
        page.reload()
        expect(field(page, "metadata.name")).to_have_value("my-run")


@pytest.mark.slow
def test_an_exception_in_a_page_is_one_line_of_text(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(BREAKAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with served(tmp_path, PATH="", tracebacks=True) as address, chromium(address) as page:
        page.goto(address)
        expect(page.get_by_text("nrl failed with RuntimeError('**broken**')")).to_be_visible()
        page.get_by_role("link", name="Runs").click()
        page.wait_for_url("**/runs")
        page.reload()
        expect(page.get_by_text("nrl failed with RuntimeError('**broken**')")).to_be_visible()
