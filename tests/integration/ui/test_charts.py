"""The charts' legends."""

import pytest
from playwright.sync_api import expect

from tests.support.ui.browser import chromium, served
from tests.support.ui.run_directories import finished_run

IS_FULLY_VISIBLE = (
    "entry => entry.scrollWidth <= entry.clientWidth && entry.getBoundingClientRect().right <= innerWidth"
)
SWATCH = "entry => getComputedStyle(entry, '::before').borderTop"


def assert_readable(entries, names):
    expect(entries).to_have_text(names)
    assert all(entry.evaluate(IS_FULLY_VISIBLE) for entry in entries.all())
    assert len({entry.evaluate(SWATCH) for entry in entries.all()}) == len(names)


@pytest.mark.slow
def test_a_legend_has_each_name_in_full_with_a_mark_of_its_own(tmp_path):
    names = [f"qwen25-7b-instruct-gsm8k-learning-rate-sweep-seed-{seed}" for seed in range(8)]
    directories = [finished_run(tmp_path / name) for name in names]
    parts = [f"my_project.rewards.and.a.rather.long.module.name:function_{number}" for number in range(12)]
    directories[0].add_metrics({"step": 21, **{f"reward/{part}": 1 for part in parts}})
    with served(tmp_path, PATH="") as address, chromium(address) as page:
        page.goto(f"{address}compare?" + "&".join(f"run={directory.path}" for directory in directories))
        assert_readable(page.locator(".nrl-legend li"), names)
        page.get_by_text("How their specs differ").scroll_into_view_if_needed()
        expect(page.locator(".nrl-legend")).to_be_in_viewport(ratio=1)

        page.goto(f"{address}run?run={directories[0].path}")
        assert_readable(page.locator(".nrl-legend").first.locator("li"), ["math", "format", *parts])
