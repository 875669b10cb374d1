"""Tracks what the rows so far say of the columns: how each is spelled, and whether it has numbers, text or both."""

from nrl_api.errors import UserError, one_line
from nrl_trainer.data.readers.formats.row_types import SpelledFloat
from nrl_trainer.data.table import Row, column_key
from nrl_trainer.data.values import is_nan

_MAX_CACHED_KEY_LISTS = 1000


class ColumnStats:
    """The columns of one data set. Of names that differ only in case or spaces, the first spelling stays."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}  # An ordered set.
        self.with_spelled_floats: set[str] = set()
        self.with_nan: set[str] = set()
        self._with_text: set[str] = set()
        self._with_numbers: set[str] = set()
        self._first_spellings: dict[str, str] = {}  # By `column_key`.
        self._names_by_keys: dict[tuple[str, ...], tuple[str, ...]] = {}  # Most rows have the same keys.

    @property
    def mixed(self) -> set[str]:
        """The columns that have numbers in some rows and text in others."""
        return self._with_numbers & self._with_text

    def add(self, row: Row) -> Row:
        """Notes the types of the row's values, and returns the row under the names that the columns keep."""
        keys = tuple(row)
        names = self._names_by_keys.get(keys) or self._assign_names(keys)
        if names != keys:
            row = dict(zip(names, row.values(), strict=True))
        for name, value in row.items():
            if type(value) is str:
                if value:
                    self._with_text.add(name)
            elif isinstance(value, int | float) and not isinstance(value, bool):
                self._with_numbers.add(name)
                if isinstance(value, SpelledFloat):
                    self.with_spelled_floats.add(name)
                elif is_nan(value):
                    self.with_nan.add(name)
        return row

    def require_shared_column(self, first_row: Row, label: str) -> None:
        """Refuses a file whose first row has none of the columns of the files before it."""
        if any(column_key(key) in self._first_spellings for key in first_row):
            return
        its_columns = one_line(", ".join(first_row), 200)
        earlier_columns = one_line(", ".join(self.names), 200)
        raise UserError(
            f"{label}: its columns ({its_columns}) are none of those of the files before it ({earlier_columns}); "
            "name only the files of rows, with a glob"
        )

    def _assign_names(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(map(self._name_for, keys))
        if len(set(names)) < len(names):  # Q and q in one row are two columns after all.
            names = tuple(key if names.count(name) > 1 else name for key, name in zip(keys, names, strict=True))
        self.names.update(dict.fromkeys(names))
        if len(self._names_by_keys) < _MAX_CACHED_KEY_LISTS:
            self._names_by_keys[keys] = names
        return names

    def _name_for(self, key: str) -> str:
        return key if key in self.names else self._first_spellings.setdefault(column_key(key), key.strip())
