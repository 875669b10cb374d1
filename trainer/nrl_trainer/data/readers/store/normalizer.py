"""Gives values one form in every file format, so that a template writes the same text for them.

Parquet and Arrow have one type for all objects at the same place in a column. Each object then has the keys of all the
others, with nulls, in the order in which the keys first appear. Of the objects that a template writes out whole, which
are called verbatim here, the nulls are dropped. The order cannot be got back, so other formats are given it too.
"""

import json
from typing import Any

from nrl_trainer.data.table import Row, column_key

_VERBATIM_COLUMNS = ("tools", "functions", "chat_template_kwargs")
_VERBATIM_KEYS = ("tools", "arguments", "content")  # At any depth.
_MOST_KEYS = 100_000  # Bounds the memory for data whose keys are ids.


class TypedRow(dict[str, Any]):
    """A row of Parquet or Arrow, with the Arrow type of each column."""

    def __init__(self, values: Row, types: dict[str, Any]) -> None:
        super().__init__(values)
        self.types = types


class SpacedRow(dict[str, Any]):
    """A row of a table whose cells still begin with the space that was typed after each separator."""


class _Place:
    """The keys that objects at one place in the rows have had so far, each with its rank and the place below it."""

    def __init__(self) -> None:
        self.keys: dict[str, tuple[int, _Place]] = {}


class Normalizer:
    """Takes the rows of one data set, in their order."""

    def __init__(self) -> None:
        self._root = _Place()
        self._key_count = 0

    def normalized(self, row: Row) -> Row:
        if isinstance(row, SpacedRow):
            return {column: cell.lstrip(" ") for column, cell in row.items()}
        normal = dict(row)
        for column, value in row.items():
            is_verbatim = column_key(column) in _VERBATIM_COLUMNS
            if isinstance(row, TypedRow):
                normal[column] = value = _untyped(value, row.types[column], is_verbatim=is_verbatim)
            if isinstance(value, dict | list):
                _, place = self._entry(self._root, column_key(column))
                normal[column] = self._ordered(value, place, is_verbatim=is_verbatim)
        return normal

    def _ordered(self, value: Any, place: _Place, *, is_verbatim: bool) -> Any:
        if isinstance(value, list):
            return [self._ordered(item, place, is_verbatim=is_verbatim) for item in value]
        if not isinstance(value, dict):
            return value
        ranks = {}
        ordered = {}
        for key, item in value.items():
            if is_verbatim or isinstance(item, dict | list):
                ranks[key], below = self._entry(place, key)
                ordered[key] = self._ordered(item, below, is_verbatim=is_verbatim or _holds_verbatim(value, key))
            else:
                ordered[key] = item
        return {key: ordered[key] for key in sorted(ordered, key=ranks.__getitem__)} if is_verbatim else ordered

    def _entry(self, place: _Place, key: str) -> tuple[int, _Place]:
        if key in place.keys:
            return place.keys[key]
        entry = len(place.keys), _Place()
        if self._key_count < _MOST_KEYS:
            place.keys[key] = entry
            self._key_count += 1
        return entry


def _holds_verbatim(holder: dict[str, Any], key: str) -> bool:
    is_call_input = key in ("input", "parameters") and "name" in holder
    return key in _VERBATIM_KEYS or is_call_input


def _untyped(value: Any, arrow_type: Any, *, is_verbatim: bool) -> Any:
    """The value as JSON would have it."""
    import pyarrow

    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":  # As datasets saves values of mixed types.
        return json.loads(value)
    if pyarrow.types.is_map(arrow_type):
        return {str(key): _untyped(item, arrow_type.item_type, is_verbatim=is_verbatim) for key, item in value}
    if pyarrow.types.is_struct(arrow_type):
        return {
            key: _untyped(item, arrow_type.field(key).type, is_verbatim=is_verbatim or _holds_verbatim(value, key))
            for key, item in value.items()
            if item is not None or not is_verbatim
        }
    if isinstance(arrow_type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        if not is_verbatim and pyarrow.types.is_primitive(arrow_type.value_type):
            return value
        return [_untyped(item, arrow_type.value_type, is_verbatim=is_verbatim) for item in value]
    return _scalar(value, arrow_type) if is_verbatim else value


def _scalar(value: Any, arrow_type: Any) -> Any:
    import numpy
    import pyarrow

    if pyarrow.types.is_float32(arrow_type):
        return float(str(numpy.float32(value)))  # 0.1, and not 0.10000000149011612.
    if pyarrow.types.is_timestamp(arrow_type):
        return value.removesuffix("T00:00:00")  # Arrow's reader of JSON takes the text of a date for a timestamp.
    return value
