"""The example of a folder of files as people save them, on a tiny model."""

import json
import os
import shutil
import subprocess

import pytest

from nrl_api.run_directory import RunDirectory
from tests.support import CHECKOUT, PLUGIN, write_rows

pytestmark = pytest.mark.slow
CLEAN = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of the USA?": "Washington, D.C.",
    "What is the dialling code of Moscow?": "007 495",
    "What is the capital of Kenya?": "Nairobi",
    "How many capitals has South Africa?": "3",
    "What is the capital of Peru?": "Lima",
    "How many districts has Vienna?": "23",
}


def test_a_folder_as_it_was_left_trains_as_a_clean_file_does(project, tmp_path):
    folder = shutil.copytree(CHECKOUT / "examples/data-files", tmp_path / "example")
    write_rows(folder / "clean.jsonl", [{"question": question, "answer": answer} for question, answer in CLEAN.items()])

    def launch(output, *settings):
        settings = (f"model.name={project / 'model'}", "model.dtype=float32", *settings)
        command = [PLUGIN, "launch", "-f", folder / "run.yaml", "--local", "--output", tmp_path / output]
        command += [f"--set={each}" for each in settings]
        done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return RunDirectory(tmp_path / output)

    left, clean = launch("left"), launch("clean", "data.train.path=clean.jsonl")
    losses = [[row["loss"] for row in each.metrics()] for each in (left, clean)]
    assert losses[0] == losses[1]
    assert len(set(losses[0])) == 4
    assert left.record().fingerprints["data"] == clean.record().fingerprints["data"]
    assert "eval/test/loss" in json.dumps(left.metrics())
    assert len(list(left.cache.rglob("*.rows"))) == 2
