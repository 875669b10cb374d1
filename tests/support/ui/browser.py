"""`kubectl nrl ui` in a process of its own, and Chromium to look at it."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from e2e.cluster import tools
from nrl_api.schema import yaml_text
from tests.support.common import PLUGIN

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@contextmanager
def served(folder, *flags, tracebacks=False, **environment):
    """Runs the web UI, and gives the address that it prints."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([PLUGIN, "ui", *flags], cwd=folder, env=os.environ | environment, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
            err = process.communicate(timeout=60)[1]
            print(err)
    assert process.returncode == 0
    assert ("Traceback" in err) == tracebacks


@contextmanager
def chromium(address):
    """Gives a page of a laptop's size. It may request only for what is below the address, and show no dialog."""
    tools.from_apt({"chromium": "chromium"})
    violations = []

    def check_request(request):
        if not request.url.startswith((address, "data:", "blob:")):
            violations.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        permissions = ["clipboard-read", "clipboard-write"]
        page = browser.new_context(viewport={"width": 1366, "height": 768}, permissions=permissions).new_page()
        page.set_default_timeout(60_000)
        page.on("request", check_request)
        page.on("dialog", lambda dialog: violations.append(dialog.message))
        try:
            yield page
        finally:
            print(page.inner_text("body"))
            browser.close()
    assert violations == []


def button(page, name):
    return page.get_by_test_id("stMain").get_by_role("button", name=name, exact=True).filter(visible=True)


def field(page, path):
    """Returns the form's input, menu or switch for that field."""
    return page.locator(f'[data-path="{path}"] > :is(.box, .heading-row) > :is(input, textarea, select)').first


def suggest(page, path, value):
    page.locator(f'[data-path="{path}"] .suggestions').select_option(value)


def load(page, file):
    button(page, "Load").click()
    page.get_by_label("The path of a manifest").fill(str(file))
    page.keyboard.press("Enter")


def shown_manifest(page):
    return page.locator(".nrl-form .manifest")


def settle(page):
    """Waits until the form has drawn every edit."""
    expect(page.locator(".nrl-form:not([inert])")).to_have_attribute("aria-busy", "false")


def download(page):
    with page.expect_download() as started:
        button(page, "Download").click()
    return yaml_text.parse(started.value.path().read_text(), "the download")[0].value


def copy(page):
    button(page, "Copy").click()
    expect(page.get_by_text("Copied the manifest.")).to_be_visible()
    return yaml_text.parse(page.evaluate("navigator.clipboard.readText()"), "the clipboard")[0].value


def points(page):
    """Returns the number of points in the first chart's line."""
    line = page.locator("g.mark-line path").first
    return (line.get_attribute("d") or "").count("L") + 1 if line.count() else 0
