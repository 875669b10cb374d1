"""Code and data from a folder outside the checkout."""

import pytest

from e2e.cluster.shell import WORKSPACE
from tests.support import write_rows

GRADERS = """
import time
from pathlib import Path

def score(completions, **_):
    from helpers.marks import MARK
    time.sleep(1)
    return [MARK + float(Path("bonus.txt").read_text())] * len(completions)
"""


@pytest.mark.slow
def test_edits_after_the_launch_change_neither_a_waiting_run_nor_a_resumed_one(new_run, tmp_path, tmp_path_factory):
    data = tmp_path_factory.mktemp("elsewhere") / "rows.jsonl"
    (tmp_path / "helpers").mkdir()

    def write(number):
        (tmp_path / "graders.py").write_text(GRADERS)
        (tmp_path / "helpers/marks.py").write_text(f"MARK = {number}")
        (tmp_path / "bonus.txt").write_text(f"{number}0")
        write_rows(data, [{"question": f"{number}+{n}?", "padding": "x" * 10**5} for n in range(200)])

    write(1)
    (tmp_path / ".env").write_text("KEY=secret")
    changes = {
        "rewards": [{"name": "graders:score"}],
        "data": {"train": {"path": str(data)}},
        "training": {"steps": 20},
    }
    run = new_run("frozen-code", suspend=True, **changes)
    notes = run.start_nrl("launch", "-f", run.file).communicate()[1]
    assert ("left out .env" in notes, "Uploading" in notes) == (True, True), notes
    twin = new_run("twin", suspend=True, **changes)
    twin.file.unlink()
    assert "Uploading" not in run.start_nrl("launch", "-f", run.file, "--name", twin.name).communicate()[1]
    assert twin.status["phase"] == "Suspended"

    write(2)
    run.nrl("resume", run.name)
    run.wait_for_step(2)
    run.nrl("stop", run.name)
    write(3)
    run.nrl("resume", run.name, "--follow")
    assert [row["reward"] for row in run.directory.metrics()] == [11] * 20
    assert (run.directory.path / "samples/step-20.jsonl").read_text().startswith('{"prompt": "1+')
    digest = run.directory.record().spec["code"]["snapshot"]
    assert (WORKSPACE / "code" / f"{digest}.tar.gz").exists()
