"""`samples` and `download` on stored completions and buffers. kubectl is a stand-in; the storage is real."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas
import pytest

import nrl as client
from kubectl_nrl.storage.downloads import Downloader
from kubectl_nrl.storage.rollouts import query_for
from nrl_trainer.stored_rollouts.rows import GeneratedRows
from tests.support.plugin.stored_runs import StandIn, contents
from tests.support.stored_rollouts import episode, group, step_rows, store, writer_for
from tests.support.ui.run_directories import finished_run


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return StandIn(tmp_path, monkeypatch)


@pytest.fixture
def local_run(tmp_path):
    directory = finished_run(tmp_path / "runs/mine")
    store(directory, step_rows(0, "eval"), step_rows(1), step_rows(2), step_rows(2, "eval"))
    return str(directory.path)


def after_the_first_copy(monkeypatch, change):
    copy_files = Downloader._copy_files
    changes = [change]

    def copy_and_change(*arguments):
        copy_files(*arguments)
        if changes:
            changes.pop()()

    monkeypatch.setattr(Downloader, "_copy_files", copy_and_change)


def test_the_worst_are_shown_as_text(cluster, nrl):
    groups = [group(7, [episode("\x1b]0;x\x07", -1), episode("fine", 5)])]
    store(cluster.run(), step_rows(1), GeneratedRows(2, "train", groups, groups, groups, [-0.5, 0.5]))
    code, output, notes = nrl("samples", "demo", "--worst", "--limit=1")
    assert code == 0
    assert output.splitlines() == [
        "Prompt, row 7 of train",
        "  │ question 7",
        "Answer",
        "  │ 7",
        "Completion, reward -1 (math -1), step 2, advantage -0.5, 2 tokens",
        "  │ \\x1b]0;x\\x07",
    ]
    assert "More than these 1 match" in notes


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--best", "--limit=2"], ["train 2-1-1", "train 2-1-0"]),
        (["--worst", "--eval", "--limit=1"], ["eval 0-0-0"]),
        (["--source=held", "--row=1"], ["eval 0-1-0", "eval 0-1-1", "eval 2-1-0", "eval 2-1-1"]),
        (["--row=0", "--search", "-0-1"], ["train 1-0-1", "train 2-0-1"]),
        (["--eval", "--step=0", "--search=0-1-1"], ["eval 0-1-1"]),
    ],
)
def test_the_flags_combine(local_run, nrl, flags, expected):
    rows = json.loads(nrl("samples", local_run, *flags, "-o", "json")[1])
    assert [row["completion"] for row in rows] == expected


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--search=nothing"], 0, "it has those of steps 0 to 2"),
        (["--source=hold"], 0, "did you mean held"),
        (["--limit=10001"], 1, "limit: Input should be less than or equal to 10000"),
        (["--row", str(10**30)], 1, "Input should be less than"),
        (["--best", "--worst"], 2, "not both"),
    ],
)
def test_finding_nothing_and_bad_flags_say_why(local_run, nrl, flags, code, words):
    result = nrl("samples", local_run, *flags)
    assert result[:2] == (code, "")
    assert words in result[2]


def test_a_run_that_only_evaluates_has_samples_too(tmp_path, nrl):
    directory = finished_run(tmp_path / "runs/a", mode="evaluate", data={"train": None, "eval": [{"path": "a/b"}]})
    store(directory, step_rows(0, "eval"))
    assert "eval 0-1-1" in nrl("samples", str(directory.path))[1]


def test_the_client_gives_a_table(local_run):
    table = client.Client().get(local_run).rollouts("worst", limit=3)
    assert table["reward"] == pytest.approx([1, 1.01, 1.1])
    assert table.to_pandas()["parts"][0] == {"math": 1}


def test_a_file_that_grows_during_a_download_is_copied_again(cluster, nrl, monkeypatch):
    writer = writer_for(cluster.run())

    def add(step):
        writer.add(step_rows(step))
        writer.flush()

    add(1)
    after_the_first_copy(monkeypatch, lambda: add(2))
    assert nrl("download", "demo", "--rollouts")[:2] == (0, "demo-rollouts\n")
    assert list(pandas.read_parquet("demo-rollouts")["step"]) == [1] * 4 + [2] * 4


def test_a_buffer_of_files_is_downloaded_only_if_it_holds_still(tmp_path, nrl, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = finished_run(tmp_path / "runs/a", buffer={"kind": "files"}).path / "buffer"
    (folder / "steps").mkdir(parents=True)
    (folder / "buffer.json").write_text("{}")
    after_the_first_copy(monkeypatch, lambda: (folder / "steps/step-1.jsonl").write_text("{}\n"))
    assert "changed while it was read" in nrl("download", "runs/a", "--buffer")[2]
    assert not Path("a-buffer").exists()
    assert nrl("download", "runs/a", "--buffer")[0] == 0
    assert contents("a-buffer") == contents(folder)


def test_a_sqlite_buffer_is_not_downloaded_in_the_middle_of_a_write(tmp_path, nrl, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = finished_run(tmp_path / "runs/a", buffer={"kind": "sql"}).path / "buffer.sqlite"
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("CREATE TABLE episodes (text)")
        connection.execute("INSERT INTO episodes VALUES ('a')")
        assert "in the middle of a write" in nrl("download", "runs/a", "--buffer")[2]
        connection.commit()
    assert nrl("download", "runs/a", "--buffer")[1] == "a-buffer.sqlite\n"
    assert Path("a-buffer.sqlite").read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("buffer", "words"),
    [
        ({}, "kind is memory; try --rollouts"),
        ({"kind": "sql", "urlVariable": "DATABASE"}, "in a database server"),
        ({"kind": "files", "path": "/elsewhere/buffer"}, "download reaches only what is under"),
        ({"kind": "files"}, "has no buffer in"),
    ],
)
def test_other_buffers_are_refused_with_the_reason(tmp_path, nrl, buffer, words):
    assert words in nrl("download", str(finished_run(tmp_path / "a", buffer=buffer).path), "--buffer")[2]


def test_a_name_that_a_source_and_an_evaluation_set_share_means_the_source():
    spec = {"data": {"mixture": [{"name": "gsm8k"}], "eval": [{"name": "gsm8k"}]}}
    assert query_for(spec, source="gsm8k").wanted.split == "train"
    assert query_for(spec, source="gsm8k", evaluation=True).wanted.split == "eval"
