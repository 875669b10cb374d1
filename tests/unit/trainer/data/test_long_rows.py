"""Rows past the limit of a file are refused quickly, and rows past the run's limits are not tokenized whole."""

import io
import json
from functools import cache, partial

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.errors import UserError
from nrl_trainer.data.chat import renderer
from nrl_trainer.data.readers.formats import json_rows, limits, parquet_pages, text_rows
from nrl_trainer.data.readers.formats.json_extent import ObjectScanner
from tests.support.capped import run_capped
from tests.support.common import manifest, write_manifest, write_rows
from tests.support.trainer.data_files import COMPRESSIONS, as_arrow, as_csv, as_jsonl, as_parquet, read
from tests.support.trainer.rows import DPO, SFT, assistant, byte_tokenizer, data_sets, user

LIMIT = 1000
TRICKY = st.text('a{}"\\\né😀', max_size=8)
VALUES = st.recursive(TRICKY, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3))


def compressed_arrow(writer, codec):
    return partial(as_arrow, writer=partial(writer, options=pyarrow.ipc.IpcWriteOptions(compression=codec)))


FORMATS = {
    "jsonl": lambda rows: as_jsonl(rows).encode(),
    "indented json": lambda rows: json.dumps(rows, indent=2).encode(),
    "csv": lambda rows: as_csv(rows).encode(),
    "csv with line breaks": lambda rows: as_csv(rows).replace("aaaaaaaaaa", "aaaaaaaaa\n").encode(),
    "prose": lambda rows: "".join(row["question"] + "\n" for row in rows).encode(),
    "parquet": as_parquet,
    "arrow": as_arrow,
    "feather": compressed_arrow(pyarrow.ipc.new_file, "lz4"),
}


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_LENGTH", LIMIT)
    for module, name in (
        (json_rows, "_CHUNK_CHARACTERS"),
        (json_rows, "_LONG_ROW_CHARACTERS"),
        (text_rows, "_CHUNK_CHARACTERS"),
    ):
        monkeypatch.setattr(module, name, 64)


@pytest.mark.parametrize("compression", [None, *COMPRESSIONS])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_takes_rows_up_to_the_limit_and_no_longer(tmp_path, low_limit, form, compression):
    def saved(length):
        rows = [{"question": f"Say, {'a' * size}.", "answer": "b"} for size in (5, length, 900, 900)]
        content = FORMATS[form](rows)
        (tmp_path / "rows.txt").write_bytes(COMPRESSIONS[compression](content) if compression else content)
        return tmp_path / "rows.txt"

    if (form, compression) != ("prose", "zip"):  # Its member's name does not end in .txt.
        assert len(read(saved(LIMIT - 80)).rows) == 4
    with pytest.raises(UserError, match=r"rows\.txt.*: a row may have at most 1,000 (characters|bytes)"):
        read(saved(LIMIT + 1))


def test_a_quote_that_is_never_closed_ends_at_the_limit_of_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_LINES", 600)
    (tmp_path / "rows.csv").write_text('question,answer\na,"b\n' + "c,d\n" * 600)
    with pytest.raises(UserError, match=r":2: a row may have at most 600 lines; shorten it, or close a quote"):
        read(tmp_path / "rows.csv")


@given(st.dictionaries(TRICKY, VALUES, max_size=3), st.integers(1, 5), st.booleans())
def test_the_scanner_finds_the_end_of_any_object_wherever_the_chunks_end(row, size, escaped):
    text = json.dumps(row, ensure_ascii=escaped)
    scanner = ObjectScanner()
    ends = [scanner.ends_in(text[index : index + size]) for index in range(0, len(text), size)]
    assert ends == [False] * (len(ends) - 1) + [True]


@settings(max_examples=50)
@given(st.lists(st.dictionaries(TRICKY, VALUES, max_size=2), max_size=3), st.integers(1, 9))
def test_json_is_the_same_when_its_rows_count_as_long(rows, chunk_size):
    stream = io.TextIOWrapper(io.BytesIO(json.dumps(rows).encode()), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk_size)
        patch.setattr(json_rows, "_LONG_ROW_CHARACTERS", 1)
        assert [row for _, row in json_rows.read_rows(stream, "rows")] == rows


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_large_page_of_parquet_is_refused_only_if_it_is_compressed_tightly(tmp_path, monkeypatch, version):
    monkeypatch.setattr(parquet_pages, "MAX_PAGE_BYTES", 2**22)
    table = pyarrow.table({"question": [f"{number}{'a' * 2**16}" for number in range(100)]})
    write = partial(pyarrow.parquet.write_table, table, tmp_path / "rows", data_page_version=version)
    for options in ({"compression": "none"}, {"compression": "zstd", "write_batch_size": 1}):
        write(**options)
        assert len(read(tmp_path / "rows").rows) == 100
    write(compression="zstd")
    with pytest.raises(UserError, match=r"rows 1 to 100: a page of the column question unpacks from .* to 6,55"):
        read(tmp_path / "rows")


def huge_text(compression, start, unit, end):
    """Returns a gigabyte, in members that are joined as `cat` does."""
    compress = COMPRESSIONS[compression]
    return compress(start) + compress(unit * (2**23 // len(unit))) * 128 + compress(end)


@cache
def huge_table():
    return pyarrow.table({"prompt": ["a b " * 2**27, *["hi"] * 99], "answer": ["1"] * 100})


def huge_parquet(**options):
    out = io.BytesIO()
    pyarrow.parquet.write_table(huge_table(), out, write_statistics=False, **options)
    return out.getvalue()


def huge_arrow(writer, codec):
    options = pyarrow.ipc.IpcWriteOptions(compression=codec)
    out = io.BytesIO()
    with writer(out, huge_table().schema, options=options) as stream:
        stream.write_table(huge_table())
    return out.getvalue()


JSON_START = b'{"prompt": "hi", "answer": "1"}\n{"answer": "1", "prompt": '
HUGE = {
    **{
        f"jsonl in {name}": partial(huge_text, name, JSON_START + b'"', b"a b ", b'"}\n')
        for name in ("gzip", "bz2", "xz", "zstd")
    },
    "json of many values": partial(huge_text, "zstd", JSON_START + b"[", b"{},", b"{}]}\n"),
    "json with emoji": partial(huge_text, "zstd", JSON_START + b'"', ("a" * 1000 + "😀").encode(), b'"}\n'),
    "csv": partial(huge_text, "gzip", b"prompt,answer\nhi,1\n", b"a b ", b",1\n"),
    "csv of emoji": partial(huge_text, "zstd", b"prompt,answer\nhi,1\n", "😀".encode(), b",1\n"),
    "csv of many lines": partial(huge_text, "zstd", b'prompt,answer\nhi,1\n"', b"a\n", b'",1\n'),
    "parquet in zstd": partial(huge_parquet, compression="zstd"),
    "parquet in snappy": partial(huge_parquet, compression="snappy", use_dictionary=False),
    "feather": partial(huge_arrow, pyarrow.ipc.new_file, "lz4"),
    "arrow in zstd": partial(huge_arrow, pyarrow.ipc.new_stream, "zstd"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", HUGE)
def test_a_huge_row_is_refused_within_the_caps(tmp_path, case):
    (tmp_path / "rows").write_bytes(HUGE[case]())
    file = write_manifest(tmp_path / "run.yaml", manifest(data={"train": {"path": "./rows"}}))
    (line,) = run_capped("data", "-f", file).splitlines()
    assert line.startswith("error: ./rows")
    assert "a row may have at most" in line or "and the limit is 268,435,456" in line


@pytest.mark.integration
def test_the_tokenizer_gets_only_the_start_of_a_huge_row(tmp_path, monkeypatch):
    lengths = []
    encode_batch = renderer.ChatRenderer.encode_batch

    def measured(self, texts, **options):
        lengths.extend(map(len, texts))
        return encode_batch(self, texts, **options)

    monkeypatch.setattr(renderer.ChatRenderer, "encode_batch", measured)
    write_rows(tmp_path / "rows.jsonl", [{"question": text, "answer": "1"} for text in ("hi", "a b " * 2**19)])
    assert len(data_sets(tmp_path / "rows.jsonl", tokenizer=byte_tokenizer()).prompts) == 1
    with pytest.raises(UserError, match=r"rows.jsonl:2: prompt too long: it has at least \d+ tokens"):
        data_sets(tmp_path / "rows.jsonl", tokenizer=byte_tokenizer(), overlong="fail")
    assert max(lengths) == 2**18


@cache
def tokenizer_that_drops_spaces():
    from tokenizers import normalizers

    tokenizer = byte_tokenizer.__wrapped__()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    return tokenizer


TEXTS = st.builds(
    lambda spaces, letters: f"x{' ' * spaces}{'ab' * letters}",
    st.sampled_from([0, 3000]),
    st.sampled_from([1, 9, 40, 2000]),
)


@pytest.mark.integration
@settings(max_examples=60)
@given(
    st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=3),
    st.sampled_from([None, SFT, DPO]),
    st.sampled_from(["drop", "truncate"]),
)
def test_the_same_rows_and_tokens_are_kept_as_if_all_were_tokenized(tmp_path_factory, texts, kind, overlong):
    def row(prompt, completion, other):
        if kind is SFT:
            return {"messages": [user(prompt), assistant(completion)]}
        return {"prompt": prompt, "chosen": completion, "rejected": f"y{other}"} if kind else {"prompt": prompt}

    def kept(always_tokenized):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(renderer, "_ALWAYS_TOKENIZED_CHARACTERS", always_tokenized)
            sets = data_sets(
                file, kind, tokenizer_that_drops_spaces(), overlong=overlong, maxPromptTokens=50, maxTokens=90
            )
            rows = sets.prompts or sets.examples
            return rows.validation.dropped, rows.validation.truncated, rows.take(0, len(rows))

    file = tmp_path_factory.getbasetemp() / "any-length.jsonl"
    write_rows(file, [row(*three) for three in [("a", "b", "c"), *texts]])
    assert kept(16) == kept(2**18)
