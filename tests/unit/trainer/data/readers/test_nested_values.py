"""What the writers of Parquet and Arrow do to nested values changes no token."""

import io
import json

import pyarrow
import pyarrow.json
import pyarrow.parquet
import pytest

from nrl_trainer.data.table import Table
from tests.support.common import write_rows
from tests.support.trainer.data_files import as_jsonl, as_parquet, read
from tests.support.trainer.rows import SFT, assistant, byte_tokenizer, data_sets, marked, user


def calling(arguments):
    return {"messages": [user("a"), assistant("", tool_calls=[{"name": "f", "arguments": arguments}])]}


def learned_arguments(file):
    rows = data_sets(file, SFT, byte_tokenizer(), eval=[{"path": str(file)}]).eval_examples["test"]
    texts = (marked(byte_tokenizer(), example.samples[0]) for example in rows.take(0, len(rows)))
    return [text.partition('"arguments": ')[2].partition("}</call>")[0] for text in texts]


def saved(table, folder):
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    return folder / "rows.parquet"


def typed(arguments, arguments_type):
    call = pyarrow.struct({"name": pyarrow.string(), "arguments": arguments_type})
    message = pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string(), "tool_calls": pyarrow.list_(call)})
    return pyarrow.Table.from_pylist([calling(arguments)], pyarrow.schema({"messages": pyarrow.list_(message)}))


def test_nulls_floats_order_and_dates_are_undone(tmp_path):
    rows = [calling({"n": 4, "day": "2024-01-02"}), calling({"to": {"x": 1}, "n": 2.5})]
    expected = ['{"n": 4, "day": "2024-01-02"}', '{"n": 2.5, "to": {"x": 1}}']
    assert learned_arguments(write_rows(tmp_path / "rows.jsonl", rows)) == expected
    assert learned_arguments(saved(pyarrow.json.read_json(io.BytesIO(as_jsonl(rows).encode())), tmp_path)) == expected


@pytest.mark.parametrize(
    "arguments_type",
    [pyarrow.map_(pyarrow.string(), pyarrow.float64()), pyarrow.struct({"n": pyarrow.float32()})],
    ids=["map", "float32"],
)
def test_arrows_own_types(tmp_path, arguments_type):
    assert learned_arguments(saved(typed({"n": 0.1}, arguments_type), tmp_path)) == ['{"n": 0.1}']


def test_mixed_types_as_the_datasets_library_saves_them(tmp_path):
    import datasets

    rows = [calling({"n": 4}), calling({"n": "four", "m": None})]
    rows[0]["messages"][0]["content"] = [{"type": "text", "text": "a"}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "rows.parquet")
    assert list(read(tmp_path / "rows.parquet").rows) == rows
    assert learned_arguments(tmp_path / "rows.parquet") == ['{"n": 4}', '{"n": "four", "m": null}']


def test_a_null_stays_where_the_file_can_tell_it_from_an_absent_key(tmp_path):
    assert learned_arguments(write_rows(tmp_path / "rows.jsonl", [calling({"n": None})])) == ['{"n": null}']
    file = tmp_path / "rows.parquet"
    file.write_bytes(as_parquet([calling(json.dumps({"n": None, "m": 2.0}))]))
    assert learned_arguments(file) == ['{"n": null, "m": 2.0}']


def test_rewards_still_get_the_nulls_and_the_order_of_other_columns(tmp_path):
    rows = [{"question": "a", "info": {"x": 1}}, {"question": "b", "info": {"y": 2.0, "x": 3}}]
    file = tmp_path / "rows.parquet"
    file.write_bytes(as_parquet(rows))
    assert read(file).rows[0]["info"] == {"x": 1, "y": None}
    assert list(read(write_rows(file, rows)).rows[1]["info"]) == ["y", "x"]


def test_the_fingerprint_is_of_the_values_as_the_file_has_them(tmp_path):
    """Stored checkpoints hold it, so it may not follow how values are restored."""
    table = typed({"n": 4.0}, pyarrow.map_(pyarrow.string(), pyarrow.float64()))
    assert read(saved(table, tmp_path)).fingerprint == Table.of(table.to_pylist(), "").fingerprint
