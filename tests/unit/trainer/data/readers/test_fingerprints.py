"""Stored runs hold the fingerprints of their data, and refuse to resume if those change.

The values are those that 3d82e8c gives, and for prose, which it could not read, those of e4a2864. Never update them.
"""

import datetime
import decimal
import json

import pyarrow.ipc
import pytest

from tests.support.trainer.data_files import COMPRESSIONS, as_arrow, as_csv, as_jsonl, as_parquet, read, zipped

TEXT_ROWS = [
    {"question": "1+1?", "Answer": "007", "level": "NA"},
    {"question": ' é😀, "c";\nd ', "Answer": "1,000", "level": ""},
]
NESTED_ROWS = [
    {"messages": [{"role": "user", "content": "a"}], "info": {"x": 1, "tags": ["b"]}, "score": 2.5, "ok": True},
    {"messages": [{"role": "user", "content": "c", "name": "d"}], "info": {"y": 4.0}, "score": 4.0, "ok": None},
]
TYPED_ROWS = [{"day": datetime.date(2024, 1, 2), "sum": decimal.Decimal("1.50"), "image": {"bytes": b"\0\1"}}]

TEXT = "9e6f0de386a8518ebf3166eae5da6eef8c538e91b76b98a04ddc02a669e469bc"
NESTED = "e5446d2ab44b1feed13d222311268861a8380508570fdb9c77c2c7089db00219"
TYPED = "909dae2fdcc59f1d68b20a39de2b01356f4978c00b2e65202046d5a6f895dc45"

# By the file's name: its content and its fingerprint.
FILES = {
    "text.jsonl": (as_jsonl(TEXT_ROWS), TEXT),
    "text.json": (json.dumps(TEXT_ROWS, indent=2), TEXT),
    "text.csv": (as_csv(TEXT_ROWS), TEXT),
    "text.tsv": (as_csv(TEXT_ROWS, "\t"), TEXT),
    "excel.csv": (("Sums\n" + as_csv(TEXT_ROWS, ";")).replace("\n", "\r\n").encode("utf-16"), TEXT),
    "text.parquet": (as_parquet(TEXT_ROWS), TEXT),
    "text.arrow": (as_arrow(TEXT_ROWS), TEXT),
    **{f"text.jsonl.{name}": (compress(as_jsonl(TEXT_ROWS).encode()), TEXT) for name, compress in COMPRESSIONS.items()},
    "two-files.zip": (zipped({"part-10.csv": as_csv(TEXT_ROWS[1:]), "part-2.jsonl": as_jsonl(TEXT_ROWS[:1])}), TEXT),
    "nested.jsonl": (as_jsonl(NESTED_ROWS), NESTED),
    "nested.parquet": (as_parquet(NESTED_ROWS), NESTED),
    "nested.feather": (as_arrow(NESTED_ROWS, pyarrow.ipc.new_file), NESTED),
    "typed.parquet": (as_parquet(TYPED_ROWS), TYPED),
    "typed.arrow": (as_arrow(TYPED_ROWS), TYPED),
    "numbers.jsonl": (
        '{"a": 1.50, "b": [1e3]}\n{"a": 100000000000000000000}\n{"a": NaN}',
        "66f4175058e51fbcbf8cf063393a5de0e9aeef0e6c4fac5a5beb7e2047833878",
    ),
    "numbers-among-text.jsonl": (
        '{"a": 1.50}\n{"a": "3/4"}\n{"a": NaN}\n{"a": 7}',
        "024960c2c61a17e606eb38c1d5e81bb09b0e781e98aeb4e1502fec2c0a959812",
    ),
    "spaced.csv": ('a, b\n1, "2, 3"\n', "a97e232391e66103631c1c7b8a629bdd0c8d1935fa5b110447b0fdf6ce2f1c83"),
    "spaced-but-for-quotes.csv": (
        'a, b, c\n1, 2,"3, 4"\n',
        "948f6ed104958b55e61436e562923cdb0acb8d0cd557af40c13e8f8685dc7870",
    ),
    "prose.txt": (
        "The harbour opens at dawn, and closes at dusk.  \n\n\tBoats wait outside.\n",
        "2ecd4afe3786169a7559d1c8e70805b474a59ada5304fdb13a2062cf8e7a52ba",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_has_the_fingerprint_that_stored_runs_hold(tmp_path, name):
    content, fingerprint = FILES[name]
    file = tmp_path / name
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    assert read(file, tmp_path / "cache").fingerprint == fingerprint
    assert read(file, tmp_path / "cache").fingerprint == fingerprint, "from the cache"
