"""What the rows so far say of the columns: how each is spelled, and whether it has numbers, text or both."""

import marshal
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.readers.formats.json_rows import Spelled
from nrl_trainer.data.table import Row, column_key

_SHAPES = 1000


class ColumnStats:
    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.texts: set[str] = set()
        self.numbers: set[str] = set()
        self.spelled: set[str] = set()
        self.with_nan: set[str] = set()
        self._first: dict[str, str] = {}  # The first spelling of a name is the one that stays.
        self._shapes: dict[tuple[str, ...], tuple[str, ...]] = {}

    def take(self, row: Row) -> bytes:
        """The row under the settled names, as it is stored."""
        keys = tuple(row)
        if (names := self._shapes.get(keys) or self._settle(keys)) != keys:
            row = dict(zip(names, row.values(), strict=True))
        for name, value in row.items():
            if type(value) is str:
                if value:
                    self.texts.add(name)
            elif isinstance(value, int | float) and not isinstance(value, bool):
                self.numbers.add(name)
                if value != value:
                    self.with_nan.add(name)
        try:
            return marshal.dumps(row)
        except ValueError:
            spelled = {name: (float(each), each.spelling) for name, each in row.items() if isinstance(each, Spelled)}
            self.spelled.update(spelled)
            return marshal.dumps(_unspelled(row) | spelled)

    def require_related(self, row: Row, shown: str) -> None:
        if not any(column_key(key) in self._first for key in row):
            own, others = (one_line(", ".join(names), 200) for names in (row, self.names))
            raise UserError(
                f"{shown}: its columns ({own}) are none of those of the files before it ({others}); "
                "name only the files of rows, with a glob"
            )

    def _settle(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(
            key if key in self.names else self._first.setdefault(column_key(key), key.strip()) for key in keys
        )
        if len(set(names)) < len(names):  # Such as Q and q in one row, which are two columns after all.
            names = tuple(key if names.count(name) > 1 else name for key, name in zip(keys, names, strict=True))
        self.names.update(dict.fromkeys(names))
        if len(self._shapes) < _SHAPES:
            self._shapes[keys] = names
        return names


def _unspelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unspelled(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_unspelled(each) for each in value]
    return float(value) if isinstance(value, Spelled) else value
