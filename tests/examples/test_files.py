"""The example of a folder of files as people save them, on a tiny model."""

import pytest

from tests.support.common import write_rows
from tests.support.example_launching import copy_example, launch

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
    folder = copy_example("data-files", project, tmp_path / "example")
    write_rows(folder / "clean.jsonl", [{"question": question, "answer": answer} for question, answer in CLEAN.items()])
    left = launch(folder / "run.yaml", tmp_path / "left")
    clean = launch(folder / "run.yaml", tmp_path / "clean", "data.train.path=clean.jsonl")
    losses = [[row["loss"] for row in run.metrics()] for run in (left, clean)]
    assert losses[0] == losses[1]
    assert len(set(losses[0])) == 4
    assert left.record().fingerprints["data"] == clean.record().fingerprints["data"]
    assert [row["eval/test/loss"] > 0 for row in left.evaluations()] == [True, True]
    assert len(list(left.cache.rglob("*.rows"))) == 2
