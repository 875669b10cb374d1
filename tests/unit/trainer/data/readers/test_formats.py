"""One file, as people save it."""

import csv
import datetime
import decimal
import io
import json
import tarfile

import pyarrow.ipc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.errors import UserError
from nrl_trainer.data.readers.formats import json_rows
from nrl_trainer.data.table import Table
from tests.support.trainer.data_files import COMPRESSIONS, as_arrow, as_csv, as_jsonl, as_parquet, read, zipped

ROWS = [
    {"question": "1+1?", "answer": "007", "level": "NA"},
    {"question": ' é\u2028b, "c";\n\nd ', "answer": "1,000", "level": "null"},
    {"question": '[{"role": "user", "content": "hi"}]', "answer": "1.50", "level": ""},
]
JSONL = as_jsonl(ROWS)
CSV = as_csv(ROWS)
BODY = CSV.partition("\n")[2]
TEXTS = {
    "jsonl": JSONL,
    "blank-lines": "\n" + JSONL.replace("\n", "\n\n  \n"),
    "joined-jsonl": JSONL.replace("\n", "\n\ufeff"),
    "no-last-newline": JSONL.rstrip(),
    "array": json.dumps(ROWS),
    "indented-array": json.dumps(ROWS, indent=2),
    "indented-objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "keys-in-another-case": as_jsonl(ROWS[:1]) + as_jsonl(ROWS[1:]).replace('"answer"', '" Answer"'),
    "csv": CSV,
    "tsv": as_csv(ROWS, "\t"),
    "semicolons": as_csv(ROWS, ";"),
    "all-quoted": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "sep-line": "sep=^\n" + as_csv(ROWS, "^"),
    "title": "[Draft] Sums\n" + CSV,
    "padded-title": "Sums,,\n,,\n" + CSV,
    "title-like-a-header": "Sums, week 3, by Ann\n\n" + CSV,
    "title-with-commas-over-semicolons": "Sums, week 3\n" + as_csv(ROWS, ";"),
    "blank-rows": "\n\n" + CSV.replace("NA\n", "NA\n\n,,\n , ,\n") + ",,\n",
    "empty-columns": as_csv([row | {"": "", " ": ""} for row in ROWS]),
    "spaces-in-the-header": " question , answer, level\n" + BODY,
    "joined-csv": as_csv(ROWS[:1]) + "\ufeff" + as_csv(ROWS[1:]),
    "row-numbers": as_csv([{"": index} | row for index, row in enumerate(ROWS)]),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, **extra):
        file = tmp_path / "rows.txt"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(file, **extra)

    return save


def is_clean(table):
    clean = Table.of(ROWS, "")
    return (list(table.rows), table.columns, table.fingerprint) == (ROWS, clean.columns, clean.fingerprint)


@pytest.mark.parametrize("form", TEXTS)
def test_rows_arrive_as_written(saved, form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            assert is_clean(saved(TEXTS[form].replace("\n", end).encode(encoding))), (encoding, end)


@pytest.mark.parametrize("compression", [None, *COMPRESSIONS])
def test_any_format_may_be_compressed(saved, compression):
    arrows = as_arrow(ROWS), as_arrow(ROWS, pyarrow.ipc.new_file)
    for content in (JSONL.encode(), CSV.encode("utf-16"), as_parquet(ROWS), *arrows):
        assert is_clean(saved(COMPRESSIONS[compression](content) if compression else content))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a, b\n1, "2, 3"\n', [{"a": "1", "b": "2, 3"}]),
        ('a, b, c\n1, 2,"3, 4"\n', [{"a": "1", "b": "2", "c": "3, 4"}]),
        ("a,b\n1, 2\n", [{"a": "1", "b": " 2"}]),
        ('a\tb\n"Hi" he said\t5"\n', [{"a": '"Hi" he said', "b": '5"'}]),
        (
            'prompt\nOne, two\n"Three, four"\nprompt\n',
            [{"prompt": text} for text in ("One, two", "Three, four", "prompt")],
        ),
        ('messages\n[{"role": "user", "content": "a"}]', [{"messages": '[{"role": "user", "content": "a"}]'}]),
        ('{"prompt": "a", "examples": [{}]}', [{"prompt": "a", "examples": [{}]}]),
        ("Sums\nprompt\nOne\n", [{"prompt": "One"}]),
        ("Sums\n\nq;a\n1,5;2,5\n", [{"q": "1,5", "a": "2,5"}]),
        (f'a,b\n{"x" * 10**6},"{"y" * 10**6}"\n', [{"a": "x" * 10**6, "b": "y" * 10**6}]),
        ('{"Q": 1, "q": true}\n{}', [{"Q": 1, "q": True}]),
        ('{"a": 1.50, "b": [1.50]}\n{"a": 100000000000000000000}', [{"a": 1.5, "b": [1.5]}, {"a": 10**20}]),
        *((nothing, []) for nothing in ("", "\n \n", "[]", "a,b\n", "sep=;\n", ",,\n")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_smaller_cases(saved, content, expected):
    assert list(saved(content).rows) == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["The harbour opens at dawn, and closes at dusk.", "Boats wait outside.", "A bell rings, then another."],
        ["Dear Ann, hello", "I write from Bree; it rains."],
        ['"Stop," he said; she went on, and on.', "\tIt was late, too late."],
        ["One", "Two", "Three", "Four", "Answer", "Six"],
    ],
)
def test_a_txt_file_of_prose_has_a_row_for_each_line(saved, tmp_path, lines):
    for content in ("\n".join(lines).encode(), " \r\n\r\n".join(lines).encode("utf-16")):
        table = saved(content)
        assert list(table.rows) == [{"text": line} for line in lines]
    assert table.locate(1) == f"{tmp_path}/rows.txt:3"


def test_the_manifests_columns_find_a_header_of_unusual_names(saved):
    assert saved("Sums, week 3\nFrage,Antwort\n1+1,2\n", columns={"prompt": "frage"}).columns == ["Frage", "Antwort"]


def test_numbers_among_text_are_text_as_they_were_spelled(saved):
    clean = saved("question,answer\na,7\nb,1.50\nc,3/4\nd,1e3\ne,\n")
    answers = zip("abcde", ("7", "1.50", '"3/4"', "1e3", "NaN"), strict=True)
    mixed = saved("".join(f'{{"question": "{question}", "answer": {answer}}}\n' for question, answer in answers))
    assert [row["answer"] for row in mixed.rows] == ["7", "1.50", "3/4", "1e3", None]
    assert mixed.fingerprint == clean.fingerprint


def test_the_fingerprint_follows_the_rows_alone(saved):
    assert is_clean(saved(CSV))
    assert saved("LEVEL,Question\n1,a\n").fingerprint == saved('{"question": "a", "level": 1}').fingerprint
    sparse = [{"a": [{"b": "1"}, {"c": "2"}]}, {"d": "3"}]
    filled = [{"a": sparse[0]["a"], "d": None}, {"a": None, "d": "3"}]
    assert saved(as_parquet(filled)).fingerprint == saved(as_jsonl(sparse)).fingerprint
    different_sets = [ROWS, ROWS[::-1], ROWS[:2], [{"image": {"bytes": b"a"}}], [{"image": {"bytes": b"b"}}]]
    assert len({saved(as_parquet(rows)).fingerprint for rows in different_sets}) == len(different_sets)


def test_parquets_own_types(saved):
    row = {"day": datetime.date(2024, 1, 2), "sum": decimal.Decimal("1.50"), "image": b"\0", "__index_level_0__": 5}
    assert list(saved(as_parquet([row])).rows) == [{"day": "2024-01-02", "sum": "1.50", "image": b"\0"}]


@pytest.mark.parametrize(
    ("content", "places"),
    [
        (TEXTS["blank-lines"], [":2", ":5", ":8"]),
        (TEXTS["indented-array"], [":2", ":7", ":12"]),
        (TEXTS["padded-title"], [":4", ":5", ":8"]),
        (zipped({"in.csv": CSV}), ["/in.csv:2", "/in.csv:3", "/in.csv:6"]),
        (as_parquet(ROWS), [", row 1", ", row 2", ", row 3"]),
    ],
    ids=["jsonl", "array", "csv", "zip", "parquet"],
)
def test_a_row_knows_its_place(saved, tmp_path, content, places):
    table = saved(content)
    assert [table.locate(index) for index in range(3)] == [f"{tmp_path}/rows.txt{place}" for place in places]
    assert table.folder_of(2) == tmp_path
    assert table.rows[-1] == ROWS[-1]
    assert table.rows[1:] == ROWS[1:]
    with pytest.raises(IndexError):
        table.rows[3]


def tarred():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("rows.jsonl"))
    return out.getvalue()


LONG = as_jsonl({"question": str(number**9)} for number in range(300)).encode()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (JSONL + '\n{"question": "a"\n{}', ":5: not valid JSON at line 6, column 1"),
        (JSONL + "{'question': 1}", ":4: not valid JSON at column 2"),
        (JSONL + '{"question": "a', ":4: .*may be truncated"),
        (JSONL + '["a"]', ":4: not a JSON object"),
        ("// Sums\n" + TEXTS["indented-array"], ":1: not a JSON object"),
        (f"```csv\n{CSV}```", ": this is a Markdown code block"),
        ("# Sums\n" + JSONL, ":1: not a JSON object"),
        (JSONL + '{"question": "a", "question": "b"}', ":4: the key question is given twice"),
        ('{"a":' * 10**5, ":1: .*nesting too deep"),
        (json.dumps(ROWS, indent=2)[:-2], ":16: the array has no closing"),
        (json.dumps({"data": ROWS}), ":1: the rows are within the key data"),
        (CSV + "a,1,000,b\n", ":7: column 4 has a value, but no name"),
        (CSV + "a,b\n", ":7: this row has 2 of the header's 3 values"),
        ("a,b\n1,2,3\n4,5,6\n", ":2: column 3 has a value"),
        (CSV + '"a,b,c\nd,e,f\n', ":7: a quoted value is never closed"),
        (CSV + '"a" b,c,d\n', ":7: a quoted value is followed by more text"),
        ("Sums\nquestion,Answer,answer\n", ":2: the header has the column answer 2 times"),
        ("a,b;c\n1,2;3\n", ":1: the separator could be ',' or ';'"),
        ("question,answer\na,b\ncafé,c\n".encode("cp1252"), ":3: not valid UTF-8, so it may be Windows-1252"),
        ('{"a": 1}\n{"a": "é"}'.encode("cp1252"), ":2: not valid UTF-8"),
        (CSV.encode("utf-16")[:-1], ":6: not valid UTF-16"),
        *((compress(LONG)[:-30], ": it is truncated or damaged") for compress in COMPRESSIONS.values()),
        (as_parquet(ROWS)[:-30], ": it is truncated or damaged"),
        (zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), ": this is a spreadsheet.*as CSV"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", ": this is a Git LFS pointer"),
        ("<!DOCTYPE html>\n<html>", ": this is a web page"),
        (tarred(), ": this is a tar archive"),
        (b"7z\xbc\xaf'\x1c\0\4", ":1: this is neither text nor Parquet; unpack it"),
        (b"Rar!\x1a\7\1\0", ":1: this is neither text nor Parquet; unpack it"),
        (b"SQLite format 3\0\x10\0", ":1: this is neither text nor Parquet; .* export it as JSONL or CSV"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", ":1: this is neither text nor Parquet; .* export it"),
        (b"\x80\x04\x95\x10\0\0\0", ":1: this is neither text nor Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith(":") else "",
)
def test_a_fault_is_named_with_its_file_and_line(saved, content, words):
    with pytest.raises(UserError, match=rf"rows\.txt{words}"):
        saved(content)


CELLS = st.text(st.sampled_from('ab1 ,;|\t\n"é\u2028{'), max_size=6)
WORDS = st.text(st.sampled_from('a"\\\n]é😀'), max_size=20)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS, st.lists, max_leaves=3
)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_table_comes_back(tmp_path_factory, pairs, separator):
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    (file := tmp_path_factory.getbasetemp() / "any.csv").write_text(as_csv(rows, separator), "utf-8")
    assert list(read(file).rows) == [row for row in rows if "".join(row.values()).strip()]


@settings(max_examples=50)
@given(st.lists(st.dictionaries(WORDS, VALUES, max_size=2), max_size=3), st.integers(1, 9), st.none() | st.just(1))
def test_json_is_the_same_wherever_a_chunk_ends(rows, chunk_size, indent):
    stream = io.TextIOWrapper(io.BytesIO(json.dumps(rows, indent=indent).encode()), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk_size)
        assert [row for _, row in json_rows.read_rows(stream, "rows")] == rows


@settings(max_examples=80)
@given(
    st.sampled_from(
        [CSV.encode(), JSONL.encode(), as_parquet(ROWS), *(compress(LONG[:99]) for compress in COMPRESSIONS.values())]
    ),
    st.data(),
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, content, data):
    index = data.draw(st.integers(0, len(content)))
    file = tmp_path_factory.getbasetemp() / "damaged"
    file.write_bytes(content[:index] + data.draw(st.binary(max_size=2)) + content[index + 1 :])
    try:
        outcome = read(file).locate(0)
    except IndexError:
        return
    except UserError as error:
        outcome = str(error)
    assert str(file) in outcome


@pytest.mark.parametrize(("separator", "warnings"), [(";", 1), (",", 0)])
def test_points_that_may_separate_thousands_get_one_warning(tmp_path, caplog, separator, warnings):
    rows = [{"question": "a", "answer": answer} for answer in ("0.125", "1.25", "1.250", "12.345.678")]
    (tmp_path / "rows.csv").write_text(as_csv(rows, separator))
    assert list(read(tmp_path / "rows.csv").rows) == rows
    assert ["rows.csv:4: 1.250 stays as written" in message for message in caplog.messages] == [True] * warnings
