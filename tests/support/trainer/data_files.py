"""Saves the same rows in many formats, and reads them back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from nrl_api.spec.data import DataSet
from nrl_trainer.data.readers import sources


def read(path, cache=None, field="train", copy=None, **extra):
    return sources.read(DataSet(path=str(path), **extra), field, copy, cache)


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, separator=",", **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=separator, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=2)
    return out.getvalue()


def as_arrow(rows, writer=pyarrow.ipc.new_stream):
    table = pyarrow.Table.from_pylist(rows)
    out = io.BytesIO()
    with writer(out, table.schema) as stream:
        stream.write_table(table)
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


COMPRESSIONS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "zip": lambda content: zipped({"rows": content, "__MACOSX/._rows": b"\0\5", "README.md": "Sums"}),
}
