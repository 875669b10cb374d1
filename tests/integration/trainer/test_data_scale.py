"""Memory and start-up do not grow with the rows. Run with -s for the measurements."""

import json
import subprocess
import sys

import pytest

from tests.support.common import CHECKOUT

# Processor time, which a busy machine does not change. Linux hands a parent's peak on to its child's ru_maxrss.
START = """
import json, re, sys, time
from pathlib import Path
from tests.support.trainer.rows import data_sets, plain_tokenizer

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

plain_tokenizer()
folder = Path(sys.argv[1])
before = peak()
began = time.process_time()
rows = data_sets(folder / "rows.jsonl", cache=folder / "cache", maxPromptTokens=24).prompts
batch = [prompt.content for prompt in rows.take(10**7, 64)]
print(json.dumps({"seconds": time.process_time() - began, "MiB": peak() - before, "rows": len(rows), "batch": batch}))
"""


def start(folder):
    return json.loads(subprocess.check_output([sys.executable, "-c", START, folder], cwd=CHECKOUT))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_from_a_hundred_thousand_rows_to_a_million(tmp_path):
    measurements = []
    for count in (10**5, 10**6):
        folder = tmp_path / str(count)
        folder.mkdir()
        with (folder / "rows.jsonl").open("w") as file:
            for number in range(count):
                question = f"{number:06}+1?" + (" and so on" if number % 10 == 0 else "")
                print(json.dumps({"question": question, "answer": number + 1}), file=file)
        first = start(folder)
        later = start(folder)
        assert first["rows"] == later["rows"] == 0.9 * count
        assert first["batch"] == later["batch"]
        print(count, *(f"{start_up['seconds']:.2f} s, {start_up['MiB']:.0f} MiB;" for start_up in (first, later)))
        measurements.append((first, later))
    (small, small_later), (large, large_later) = measurements
    assert large["seconds"] < 15 * small["seconds"]
    assert large_later["seconds"] < small_later["seconds"] + 1
    assert large["MiB"] < small["MiB"] + 32
    assert large_later["MiB"] < small_later["MiB"] + 32
