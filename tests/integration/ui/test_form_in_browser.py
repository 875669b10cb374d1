"""The form in Chromium, over a slow network. The cluster is the doctor's stand-in for kubectl."""

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.common import EXAMPLES, manifest, write_manifest
from tests.support.ui import browser
from tests.support.ui.browser import button, download, field, settle, shown_manifest
from tests.support.ui.latency import slow_network

pytestmark = pytest.mark.slow
MEGATRON = EXAMPLES["megatron.yaml"]


@pytest.fixture
def network(world, tmp_path):
    with browser.served(tmp_path) as address, slow_network(address) as network:
        yield network


@pytest.fixture
def page(network):
    with browser.chromium(network.address) as page:
        page.goto(network.address)
        settle(page)
        yield page


def test_download_copy_and_launch_have_the_last_keystroke(page, network, world):
    field(page, "metadata.name").fill("downloaded")
    assert download(page)["metadata"]["name"] == "downloaded"
    field(page, "spec.rewards[0].name").fill("mat")  # It is nearly one of the suggestions.
    assert browser.copy(page)["spec"]["rewards"] == [{"name": "mat"}]
    browser.suggest(page, "spec.rewards[0].name", "math")
    settle(page)

    network.round_trip_seconds = 3
    field(page, "metadata.name").fill("selected")
    shown_manifest(page).select_text()
    page.keyboard.press("Control+c")
    expect(page.get_by_text("Copied the manifest.")).to_be_visible()
    assert "name: selected" in page.evaluate("navigator.clipboard.readText()")

    settle(page)
    expect(button(page, "Launch")).to_be_disabled()  # It has no storage yet.
    field(page, "spec.storage.claimName").fill("nrl-workspace")
    field(page, "metadata.name").fill("launched")
    button(page, "Launch").dblclick()
    field(page, "metadata.name").fill("too-late")
    network.round_trip_seconds = 0.1
    page.wait_for_url("**/run?run=research*launched")
    assert [run["metadata"]["name"] for run in world.created] == ["launched"]
    assert world.created[0]["spec"]["storage"] == {"claimName": "nrl-workspace"}


def test_a_loaded_manifest_outlasts_switches_and_its_unused_fields_are_named(page, tmp_path):
    browser.load(page, MEGATRON)
    expect(shown_manifest(page)).to_contain_text("megatron")
    for _ in range(3):
        button(page, "Expert").click()
        for tab in ("Training", "Hardware"):
            page.get_by_role("tab", name=tab).click()
        button(page, "Beginner").click()
    field(page, "spec.algorithm.name").select_option("dpo")
    expect(page.locator(".notice")).to_contain_text("spec.rollout.maxNewTokens")
    field(page, "spec.algorithm.name").select_option("grpo")
    assert download(page) == yaml.safe_load(MEGATRON.read_text())
    expect(field(page, "spec.data.train.path")).to_have_value("openai/gsm8k")
    expect(page.locator(".notice")).to_be_hidden()

    browser.load(page, write_manifest(tmp_path / "wrong.yaml", manifest(modle=1)))
    expect(page.get_by_role("alert").filter(has_text="spec.modle: unknown field")).to_be_visible()
    assert download(page) == yaml.safe_load(MEGATRON.read_text())
    button(page, "Load").click()
    button(page, "Start over").click()
    expect(field(page, "metadata.name")).to_have_value("my-run")


def test_an_input_is_not_taken_away_while_it_is_typed_in(page, network):
    network.round_trip_seconds = 3
    field(page, "spec.algorithm.name").select_option("sft")
    field(page, "spec.rewards[0].name").fill("len")
    expect(page.locator(".notice")).to_contain_text("spec.rewards[0].name")
    page.keyboard.type("gth")
    network.round_trip_seconds = 0.1
    field(page, "metadata.name").click()
    expect(field(page, "spec.rewards[0].name")).to_have_count(0)
    field(page, "spec.algorithm.name").select_option("grpo")
    assert download(page)["spec"]["rewards"] == [{"name": "length"}]


def test_what_is_typed_with_no_connection_arrives_later(page):
    page.route("**/form/*", lambda route: route.abort())
    field(page, "metadata.name").fill("offline")
    button(page, "Download").click()
    expect(page.get_by_text("kubectl nrl ui does not answer")).to_have_count(2)
    page.unroute("**/form/*")
    expect(shown_manifest(page)).to_contain_text("name: offline")
    expect(page.get_by_text("kubectl nrl ui does not answer")).to_have_count(1)  # The download did fail.
    page.reload()
    expect(field(page, "metadata.name")).to_have_value("offline")
