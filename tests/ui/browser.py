"""`kubectl nrl ui` in a process of its own, and Chromium to look at it."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from e2e.cluster import tools
from tests.support import PLUGIN

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@contextmanager
def served(folder, *flags, **environment):
    """Gives the address that it prints."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([PLUGIN, "ui", *flags], cwd=folder, env=os.environ | environment, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
            err = process.communicate(timeout=60)[1]
            print(err)
    assert (process.returncode, "Traceback" in err) == (0, False)


@contextmanager
def chromium(address):
    """A laptop's window. It may ask only for what is below the address, and show no dialog."""
    tools.from_apt({"chromium": "chromium"})
    strays = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(60_000)
        page.on(
            "request", lambda request: request.url.startswith((address, "data:", "blob:")) or strays.append(request.url)
        )
        page.on("dialog", lambda dialog: strays.append(dialog.message))
        try:
            yield page
        finally:
            print(page.inner_text("body"))
            browser.close()
    assert strays == []


def button(page, name):
    return page.get_by_test_id("stMain").get_by_role("button", name=name, exact=True).filter(visible=True)


def field(page, path):
    return page.locator(f'[class*="st-key-{"".join(each if each.isalnum() else "-" for each in path)}-"] input')


def fill(page, path, text, shown=None):
    """Waits until the manifest shows it."""
    field(page, path).click()
    field(page, path).fill(text)
    if field(page, path).get_attribute("role") == "combobox":
        page.get_by_role("option").filter(has_text=text).first.click()
    else:
        field(page, path).press("Enter")
    expect(page.locator(".st-key-manifest code")).to_contain_text(shown or text)


def points(page):
    """Of the first chart's line."""
    line = page.locator("g.mark-line path").first
    return (line.get_attribute("d") or "").count("L") + 1 if line.count() else 0
