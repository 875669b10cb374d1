"""Gives values one form in every file format, so that a template writes the same text for them.

Parquet and Arrow have one type for all objects at the same place in a column. Each object then has the keys of all the
others, with nulls, in the order in which the keys first appear. Of the objects that a template writes out whole, which
are called verbatim here, the nulls are dropped. The order cannot be got back, so other formats are given it too.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from nrl_trainer.data.readers.formats.row_types import ArrowRow, SpacedRow
from nrl_trainer.data.table import Row, column_key

_VERBATIM_COLUMNS = ("tools", "functions", "chat_template_kwargs")
_VERBATIM_KEYS = ("tools", "arguments", "content")  # At any depth.
_MAX_KEYS = 100_000  # This bounds the memory for data whose keys are ids.


@dataclass
class _KeyNode:
    """One key in the tree of all keys that the rows have had so far."""

    rank: int  # How many of its siblings appeared before it.
    children: dict[str, "_KeyNode"] = field(default_factory=dict)


class RowNormalizer:
    """Normalizes the rows of one data set, which it must be given in their order."""

    def __init__(self) -> None:
        self._root = _KeyNode(0)
        self._key_count = 0

    def normalize(self, row: Row) -> Row:
        if isinstance(row, SpacedRow):
            return {column: cell.lstrip(" ") for column, cell in row.items()}
        normalized = {}
        for column, value in row.items():
            is_verbatim = column_key(column) in _VERBATIM_COLUMNS
            if isinstance(row, ArrowRow):
                value = _undo_arrow_type(value, row.types[column], is_verbatim=is_verbatim)
            if isinstance(value, dict | list):
                value = self._order_keys(value, self._child(self._root, column_key(column)), is_verbatim=is_verbatim)
            normalized[column] = value
        return normalized

    def _order_keys(self, value: Any, node: _KeyNode, *, is_verbatim: bool) -> Any:
        """Sorts the keys of the verbatim objects within a value by their first appearance in the data set."""
        if isinstance(value, list):
            return [self._order_keys(item, node, is_verbatim=is_verbatim) for item in value]
        if not isinstance(value, dict):
            return value
        ranks = {}
        items = {}
        for key, item in value.items():
            if is_verbatim or isinstance(item, dict | list):
                child = self._child(node, key)
                ranks[key] = child.rank
                item = self._order_keys(item, child, is_verbatim=is_verbatim or _holds_verbatim(value, key))
            items[key] = item
        return {key: items[key] for key in sorted(items, key=ranks.__getitem__)} if is_verbatim else items

    def _child(self, node: _KeyNode, key: str) -> _KeyNode:
        if key in node.children:
            return node.children[key]
        child = _KeyNode(rank=len(node.children))
        if self._key_count < _MAX_KEYS:
            node.children[key] = child
            self._key_count += 1
        return child


def _holds_verbatim(holder: dict[str, Any], key: str) -> bool:
    is_call_input = key in ("input", "parameters") and "name" in holder
    return key in _VERBATIM_KEYS or is_call_input


def _undo_arrow_type(value: Any, arrow_type: Any, *, is_verbatim: bool) -> Any:
    """Returns a value of this Arrow type as JSON would have it."""
    import pyarrow

    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":  # `datasets` saves values of mixed types so.
        return json.loads(value)
    if pyarrow.types.is_map(arrow_type):
        return {str(key): _undo_arrow_type(item, arrow_type.item_type, is_verbatim=is_verbatim) for key, item in value}
    if pyarrow.types.is_struct(arrow_type):
        return {
            key: _undo_arrow_type(
                item, arrow_type.field(key).type, is_verbatim=is_verbatim or _holds_verbatim(value, key)
            )
            for key, item in value.items()
            if item is not None or not is_verbatim
        }
    if isinstance(arrow_type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        if not is_verbatim and pyarrow.types.is_primitive(arrow_type.value_type):
            return value
        return [_undo_arrow_type(item, arrow_type.value_type, is_verbatim=is_verbatim) for item in value]
    return _undo_scalar_type(value, arrow_type) if is_verbatim else value


def _undo_scalar_type(value: Any, arrow_type: Any) -> Any:
    import numpy
    import pyarrow

    if pyarrow.types.is_float32(arrow_type):
        return float(str(numpy.float32(value)))  # This gives 0.1, and not 0.10000000149011612.
    if pyarrow.types.is_timestamp(arrow_type):
        return value.removesuffix("T00:00:00")  # Arrow's reader of JSON takes the text of a date for a timestamp.
    return value
