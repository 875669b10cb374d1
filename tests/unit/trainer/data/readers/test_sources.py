"""Folders, globs and hub data sets, and the cache of their rows."""

import errno
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nrl_api.errors import UserError
from nrl_trainer.data.readers.formats import detection
from nrl_trainer.data.readers.store import cache, row_store
from tests.support.code_sources import fill
from tests.support.trainer.data_files import as_parquet, read, zipped


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder_with(*names):
    """Makes a folder in which each file's one row has its name."""
    return fill(Path("set"), {name: json.dumps({"question": name}) for name in names})


def questions(*arguments, **extra):
    return [row["question"] for row in read(*arguments, **extra).rows]


def test_a_folder_is_read_in_natural_order_without_what_lies_beside_the_rows(caplog):
    rows = {
        "part-10.jsonl.gz": gzip.compress(b'{"QUESTION": "d", "level": 1}'),
        "part-2.csv": "Question ;answer\nb;3/4\n",
        "Part-1.parquet": as_parquet([{"question": "a", "answer": 7}]),
        "part-3.txt": "question\nc\n",
        "sub/more.zip": zipped({"10.csv": "question\nf", "9.csv": "question\ne"}),
    }
    never_data = [
        "README.md",
        "LICENSE",
        "a.PNG",
        ".hidden.csv",
        ".git/x.json",
        "_SUCCESS",
        "dataset_info.json",
        "a.csv~",
    ]
    never_data += ["make.py", "out/logs/attempt-1.log", "out/metrics.jsonl", "~$a.csv"]
    unrelated = {"notes.txt": "To do\nmore sums\n", "sheet.xlsx": zipped({"[Content_Types].xml": ""})}
    fill(Path("set"), rows | dict.fromkeys(never_data, '{"question": "no"}') | unrelated)
    Path("set/sub/loop").symlink_to("..")
    table = read("set")
    assert [row["question"] for row in table.rows] == list("abcdef")
    assert (table.columns, table.rows[0]["answer"]) == (["question", "answer", "level"], "7")
    assert (table.locate(1), table.locate(5)) == ("set/part-2.csv:2", "set/sub/more.zip/10.csv:2")
    assert table.folder_of(5) == Path("set/sub").absolute()
    assert "set/notes.txt, set/sheet.xlsx" in caplog.text


SPLIT = ("train-2.jsonl", "train-10.jsonl", "sums_test.jsonl", "dev/a.jsonl")
SUBSETS = [f"{subset}/{split}-00000-of-00001.jsonl" for subset in ("easy", "hard") for split in ("train", "test_sft")]


@pytest.mark.parametrize(
    ("files", "path", "extra", "expected"),
    [
        (SPLIT, "set", {}, SPLIT[:2]),
        (SPLIT, "set", {"split": "test"}, ["sums_test.jsonl"]),
        (SPLIT, "set", {"split": "validation", "field": "eval[0]"}, ["dev/a.jsonl"]),
        (SPLIT, "set/train-*", {}, SPLIT[:2]),
        (SPLIT, "set/**/a.jsonl", {}, ["dev/a.jsonl"]),
        (["train/a.jsonl", "train/test.jsonl"], "set", {"split": "train"}, ["train/a.jsonl"]),
        (["test-1.jsonl", "test-2.jsonl"], "set", {"field": "eval[0]"}, ["test-1.jsonl", "test-2.jsonl"]),
        (["contest.jsonl", "train.jsonl"], "set", {}, ["contest.jsonl", "train.jsonl"]),
        (SUBSETS, "set", {"subset": "hard", "split": "test_sft"}, SUBSETS[3:]),
        (["a[1].jsonl", "a1.jsonl"], "set/a[1].jsonl", {}, ["a[1].jsonl"]),
    ],
)
def test_which_files_are_meant(files, path, extra, expected):
    folder_with(*files)
    assert questions(path, **extra) == list(expected)


@pytest.mark.parametrize(
    ("files", "path", "extra", "words"),
    [
        (SPLIT, "set/*.jsonl", {}, "train.path: .* several splits, .*sums_test.jsonl.*; narrow the pattern"),
        (SPLIT, "set", {"field": "eval[1]"}, r"several splits.*set spec.data.eval\[1\].split"),
        (["sums.jsonl", "sumsTest.jsonl"], "set", {}, "several splits"),
        (SPLIT, "set", {"split": "tset"}, "train.split: set has no files of a split tset; did you mean test"),
        (SUBSETS, "set", {"subset": "hrad"}, "train.subset: .*did you mean hard"),
        (["a.csv"], "set/a.csv", {"split": "test"}, "is a file, which has no subsets or splits"),
        (["a.csv"], "set/*.csv", {"subset": "a"}, "is a glob"),
        (["a.csv"], "set/*.tsv", {}, r"no file matches set/\*.tsv"),
        (["sums.csv"], "set/sum.csv", {}, "there is no file or folder set/sum.csv; did you mean set/sums.csv"),
        (["README.md"], "set", {}, "has no file of rows"),
    ],
)
def test_what_is_unclear_is_refused(files, path, extra, words):
    folder_with(*files)
    with pytest.raises(UserError, match=words):
        read(path, **extra)


def test_no_file_of_a_folder_is_lost_or_taken_in_silence():
    fill(folder_with("a.jsonl"), {"stats.json": '{"count": 1}'})
    with pytest.raises(UserError, match=r"set/stats.json: its columns \(count\) are none of .*\(question\)"):
        read("set")
    Path("set/b.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match=r"set/b\.jsonl: cannot read it: No such file"):
        read("set")


def test_notes_beside_rows_of_text_are_not_more_of_them():
    fill(Path("set"), {"a.jsonl": '{"text": "a"}', "notes.txt": "To do, soon: more sums."})
    assert list(read("set").rows) == [{"text": "a"}]
    assert list(read("set/*.txt").rows) == [{"text": "To do, soon: more sums."}]


def test_an_archive_has_splits_as_a_folder_does():
    Path("all.zip").write_bytes(zipped({f"sums/{split}.csv": f"question\n{split}" for split in ("test", "train")}))
    assert (questions("all.zip"), questions("all.zip", split="test")) == (["train"], ["test"])


def test_a_data_set_in_the_hubs_layout():
    configs = [
        {"config_name": name, "data_files": [{"split": "dev", "path": f"{name}*"}]} for name in ("easy", "hard", "gone")
    ]
    configs.append({"config_name": "plain", "data_dir": "in", "data_files": "*.jsonl"})
    fill(
        folder_with("easy.jsonl", "hard.jsonl", "in/a.jsonl"),
        {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n"},
    )
    assert questions("set", subset="hard", split="dev") == ["hard.jsonl"]
    assert questions("set", subset="plain") == ["in/a.jsonl"]
    for extra, words in (
        ({}, "subset: set has several; choose from easy, hard"),
        ({"subset": "hard"}, "split: set has no split train; choose from dev"),
        ({"subset": "gone", "split": "dev"}, "lacks gone"),
    ):
        with pytest.raises(UserError, match=words):
            read("set", **extra)


@pytest.mark.slow
def test_what_the_datasets_library_saves_and_loads(hub):
    import datasets

    image = {"bytes": b"not decoded", "path": "a.png"}
    rows = [{"question": str(number), "image": image} for number in range(300)]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    datasets.DatasetDict(train=dataset, test=dataset.select([5, 3])).save_to_disk("saved", num_shards={"train": 3})
    assert list(read("saved").rows) == list(read("saved/train").rows) == rows
    assert questions("saved", split="test") == ["5", "3"]
    dataset.to_parquet("train.parquet")
    hub.push("datasets/org/sums", {"train.parquet": Path("train.parquet").read_bytes()})
    table = read("org/sums", Path("cache"))
    assert (list(table.rows), table.fingerprint) == (rows, read("saved").fingerprint)
    assert (table.locate(1), table.folder_of(1)) == ("org/sums, row 2", None)
    assert questions("org/sums", Path("cache"), split="train[1:3]") == ["1", "2"]
    assert read("org/sums", Path("cache")).cache_key == table.cache_key


def test_a_second_open_parses_nothing_even_from_a_fresh_copy(monkeypatch):
    first = read(folder_with("a.jsonl", "b.jsonl"), Path("cache"))
    shutil.copytree("set", "copy", copy_function=shutil.copy)
    monkeypatch.setattr(detection, "read_rows", None)
    second = read("theirs", Path("cache"), copy=Path("copy"))
    assert (list(second.rows), second.fingerprint) == (list(first.rows), first.fingerprint)
    assert (second.cache_key, second.locate(1)) == (first.cache_key, "theirs/b.jsonl:1")
    assert second.folder_of(1) == Path("copy").absolute()


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(monkeypatch):
    file = folder_with("a.jsonl") / "a.jsonl"
    before = file.stat()
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)
    first = read(file, Path("cache"))
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_text(file.read_text().replace("a.", "b."))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = read(file, Path("cache"))
    assert (first.rows[0], second.rows[0]) == ({"question": "a.jsonl"}, {"question": "b.jsonl"})
    assert first.cache_key != second.cache_key


def test_a_file_that_grows_while_it_is_read_is_not_kept(monkeypatch):
    file = folder_with("a.jsonl") / "a.jsonl"
    read_rows = detection.read_rows

    def change_and_read(*arguments):
        file.write_text('{"question": 1}')
        return read_rows(*arguments)

    monkeypatch.setattr(detection, "read_rows", change_and_read)
    with pytest.raises(UserError, match="changed while it was read"):
        read(file, Path("cache"))
    assert not list(Path("cache").iterdir())


@pytest.mark.parametrize("left", [0, 5, 60, -1])
def test_a_damaged_cache_is_written_anew(left):
    read(folder_with("a.jsonl"), Path("cache"))
    (cache_file,) = Path("cache").glob("*.rows")
    complete = cache_file.read_bytes()
    cache_file.write_bytes(complete[:left])
    assert questions("set", Path("cache")) == ["a.jsonl"]
    assert cache_file.stat().st_size == len(complete)


def test_a_cache_that_is_full_or_cannot_be_made_only_costs_time(monkeypatch, caplog):
    assert questions(folder_with("a.jsonl"), Path("set/a.jsonl/cache")) == ["a.jsonl"]
    write = row_store.write

    def until_full(files, out):
        rows = write(files, out)
        if "cache" in str(out.name):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rows

    monkeypatch.setattr(row_store, "write", until_full)
    assert questions("set", Path("cache")) == ["a.jsonl"]
    assert not list(Path("cache").iterdir())
    assert "No space left" in caplog.text


MEASURE = """
import json, pathlib, re, sys, time
from nrl_api.spec.data import DataSet
from nrl_trainer.data.readers import sources
from nrl_trainer.data.readers.store import cache
cache._SETTLED_NS = 0
seconds = []
for _ in range(2):
    started = time.process_time()
    table = sources.read(DataSet(path=sys.argv[1]), "train", None, pathlib.Path("cache"))
    last = table.rows[-1]["answer"]
    seconds.append(time.process_time() - started)
assert sum(1 for _ in table.rows) == int(last) + 1
print(json.dumps([*seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024]))
"""


def write_many(file, count):
    rows = (
        {"question": f"A shop has {number} pens and sells 3. How many?", "answer": str(number)}
        for number in range(count)
    )
    if file.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file)
        return
    with file.open("w") as out:
        if file.suffix == ".jsonl":
            out.writelines(json.dumps(row) + "\n" for row in rows)
        elif file.suffix == ".json":
            out.write("[")
            out.writelines(json.dumps(row) + "," for row in rows)
            out.write("]")
        else:
            out.write("question,answer\n")
            out.writelines(",".join(row.values()) + "\n" for row in rows)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_memory_and_a_second_open_stay_flat_up_to_a_million_rows(suffix):
    measurements = []
    for count in (10**5, 10**6):
        file = Path(f"rows{suffix}")
        write_many(file, count)
        measurements.append(json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, file])))
        print(suffix, count, "rows: first open {:.2f} s, second {:.4f} s, {:.0f} MiB".format(*measurements[-1]))
    (first, second, memory), (first_of_many, second_of_many, memory_of_many) = measurements
    assert memory_of_many < memory + 20
    assert second_of_many < second + 0.02
    assert first_of_many < 20 * first
