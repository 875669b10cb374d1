"""The web UI, in Chromium, against the cluster."""

import pytest
from playwright.sync_api import expect

from e2e.cluster.shell import KUBECONFIG, WORKSPACE, until
from e2e.runs import PROJECT
from tests.support.common import REWARDS, tiny_model, write_rows
from tests.support.ui.browser import button, chromium, field, points, served, shown_manifest, suggest

pytestmark = pytest.mark.slow


def test_a_beginner_launches_a_run_sees_it_learn_and_stops_it(new_run, tmp_path):
    run = new_run("ui")
    folder = tmp_path / "project"
    folder.mkdir()
    model = tiny_model(WORKSPACE / PROJECT / "roomy-model", max_position_embeddings=2048)  # For the default lengths.
    for path in [model, *model.iterdir()]:
        path.chmod(0o755)
    (folder / "mine.py").write_text(REWARDS)
    write_rows(folder / "rows.jsonl", [{"question": f"{number}+1?"} for number in range(32)])
    with served(folder, KUBECONFIG=str(KUBECONFIG)) as address, chromium(address) as page:
        page.goto(address)
        expect(page.get_by_text("It would not start")).to_be_visible()  # The cluster has no GPU.
        expect(button(page, "Launch")).to_be_disabled()
        field(page, "metadata.name").fill(run.name)
        field(page, "spec.model.name").fill(f"{PROJECT}/roomy-model")
        field(page, "spec.data.train.path").fill("rows.jsonl")
        field(page, "spec.rewards[0].name").fill("mine:vowels")
        field(page, "spec.cluster.trainer.gpus").fill("0")
        suggest(page, "spec.storage.claimName", "nrl-workspace")
        expect(page.get_by_text("It should fit")).to_be_visible()
        expect(shown_manifest(page)).to_contain_text("claimName: nrl-workspace")
        button(page, "Launch").click()

        expect(page.locator(".title")).to_have_text(run.name)
        first = until("the reward curve", lambda: points(page), 400)
        until("the curve to grow", lambda: points(page) >= first + 2, 200)
        expect(page.locator(".heading").first).to_have_text("Reward")
        button(page, "Checkpoint").click()
        expect(page.get_by_text("Saved step")).to_be_visible()

        button(page, "Stop").click()
        expect(page.get_by_text("Suspended", exact=True)).to_be_visible(timeout=180_000)
        step = run.status["progress"]["step"]
        assert run.status["phase"] == "Suspended"
        assert run.status["checkpoints"][0]["step"] == step
        until("every step to be drawn", lambda: points(page) == step)
        page.get_by_role("tab", name="Samples").click()
        expect(page.get_by_text(f"Step {step}", exact=True)).to_be_visible()

        button(page, "Resume").click()
        run.wait("a second attempt", lambda status: len(status["attempts"]) == 2)
    until(
        "the web UI's pods to go",
        lambda: not run.kubectl("get", "pods", "--selector=nrl.dev/role=reader", "--output=name"),
    )
