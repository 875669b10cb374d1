"""The real server, and what a real browser makes of it."""

import http.client
import socket
import time
from urllib.parse import quote, urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from kubectl_nrl.manifest.loading import load
from tests.support.common import manifest, write_manifest
from tests.support.ui.browser import button, chromium, field, points, served, shown_manifest
from tests.support.ui.run_directories import MARKUP, finished_run

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Gives a folder with Streamlit settings of the user's, which must not count."""
    folder = tmp_path_factory.mktemp("home")
    (folder / ".streamlit").mkdir()
    settings = "[server]\naddress = '0.0.0.0'\nbaseUrlPath = 'mine'\n[browser]\ngatherUsageStats = true\n"
    (folder / ".streamlit/config.toml").write_text(settings)
    return folder


@pytest.fixture(scope="module")
def address(home):
    with served(home, PATH="", STREAMLIT_BROWSER_GATHER_USAGE_STATS="true") as address:
        yield address


def get(address, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    connection.close()
    return response


def test_it_listens_on_loopback_alone(address):
    port = urlsplit(address).port
    listening = {
        connection.laddr.ip
        for connection in psutil.net_connections()
        if connection.status == "LISTEN" and connection.laddr.port == port
    }
    assert listening == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("", {}, 200),
        ("runs", {"Accept": "text/html"}, 200),
        ("form/static/main.js", {}, 200),
        ("form/view", {}, 405),
        ("_stcore/health", {}, 200),
        ("_stcore/stream", UPGRADE, 101),
    ],
)
def test_each_request_needs_the_token_and_our_own_origin(path, headers, status, address):
    token = urlsplit(address).path
    origin = f"http://{urlsplit(address).netloc}"
    assert get(address, token + path, Origin=origin, **headers).status == status
    for wrong in ("/", f"{token[:-2]}/", f"{token[:-1]}0/", "/%C3%A9/", f"/.{token}"):
        assert get(address, wrong + path, **headers).status == 403
    assert get(address, token + path, Origin="http://127.0.0.1:1", **headers).status == 403
    assert get(address, token + path, Host="rebound.invalid", **headers).status == 403


def test_the_web_ui_may_load_nothing_from_elsewhere(address):
    headers = get(address, urlsplit(address).path).headers
    assert headers["Content-Security-Policy"].startswith("default-src 'self' ws://127.0.0.1:")
    assert headers["Referrer-Policy"] == "no-referrer"


def test_what_is_wrong_is_said_before_it_serves(nrl, tmp_path, monkeypatch):
    file = write_manifest(tmp_path / "run.yaml", manifest(modle=1))
    assert "spec.modle: unknown field" in nrl("ui", "-f", file)[2]
    assert "--runs: " in nrl("ui", "--runs", file)[2]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in nrl("ui", "--port", taken.getsockname()[1])[2]
    monkeypatch.setattr("kubectl_nrl.verbs.ui.find_spec", lambda _: None)
    assert "nrl[ui]" in nrl("ui")[2]


@pytest.mark.slow
def test_with_no_cluster_a_manifest_is_uploaded_changed_and_downloaded(address, tmp_path):
    with chromium(address) as page:
        page.goto(address)
        expect(page.get_by_text("No cluster")).to_be_visible()
        button(page, "Load").click()
        page.locator("input[type=file]").set_input_files(write_manifest(tmp_path / "old.yaml", manifest("old")))
        expect(shown_manifest(page)).to_contain_text("name: old")
        field(page, "metadata.name").fill("new")
        with page.expect_download() as download:
            button(page, "Download").click()
        assert download.value.suggested_filename == "new.yaml"
        assert load(str(download.value.path())).run.as_written() == manifest("new")


@pytest.mark.slow
def test_what_others_wrote_stays_text(address, home):
    directory = finished_run(home / "runs/<b>*a*", name=MARKUP, text=MARKUP, model={"name": MARKUP})
    directory.add_metrics({"step": 21, f"reward/{MARKUP}": 1, f"{MARKUP}Seconds".replace("/", ""): 1, "stepSeconds": 1})
    directory.write_evaluations([{"step": 1, "eval/**bold** <img src=x>/reward": 1}])
    other = finished_run(home / "runs/plain")
    with chromium(address) as page:

        def shows(text):
            main = page.get_by_test_id("stMain")
            expect(main).to_contain_text(text)
            assert main.locator("img, a[href], .katex, b, em, strong:text('bold')").count() == 0

        page.goto(f"{address}run?run={quote(str(directory.path))}")
        shows("Evaluation on **bold** <img src=x>")
        for tab, text in {
            "Time": "The mean",
            "Samples": f"2+2?Answer4Completion, reward 1 ({MARKUP} 1){MARKUP}",
            "Logs": f"Step 1\n{MARKUP}",
            "Spec": "dtype",
        }.items():
            page.get_by_role("tab", name=tab).click()
            shows(text)
        button(page, "Copy to form").click()
        expect(page.get_by_text("metadata.name: may have")).to_be_visible()
        shows("**bold**")
        page.goto(f"{address}compare?run={quote(str(directory.path))}&run={other.path}")
        shows("How their specs differ")
        page.goto(f"{address}run?run={quote(MARKUP)}")
        shows("is not the name of a run")


@pytest.mark.slow
def test_a_run_of_100_000_steps_draws_in_under_2_seconds(address, home):
    """This is timed in a window that has drawn a chart before. The first also loads the code that draws."""
    seconds = []
    folders = [finished_run(home / f"long-{number}", steps).path for number, steps in enumerate((20, 100_000))]
    with chromium(address) as page:
        page.goto(f"{address}runs")
        for folder in folders:
            page.get_by_label("Open a run directory").fill(str(folder))
            started = time.monotonic()
            page.keyboard.press("Enter")
            page.wait_for_function("document.querySelectorAll('g.mark-line path').length == 8")
            seconds.append(time.monotonic() - started)
            drawn = points(page)
            page.get_by_role("link", name="Runs").click()
    print(f"The first run drew in {seconds[0]:.2f} s, and the long one in {seconds[1]:.2f} s")
    assert drawn > 250
    assert seconds[1] < 2
