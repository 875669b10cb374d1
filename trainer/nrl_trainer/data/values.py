"""Converts a cell's value, so that it reads the same whichever format or writer the file came from."""

import ast
import json
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from nrl_api.errors import UserError, one_line

_MAX_EXACT_INTEGER = 2**53  # Above this, a float is not the integer that it seems to be.
_BOOLEANS = {"true": True, "false": False}


def as_text(value: Any) -> Any:
    """Returns a number as a CSV file would have it, or None if it is not finite. Anything else stays as it is."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    number = Decimal(str(value))
    return format(number, "f") if number.is_finite() else None


def as_model_text(value: Any) -> Any:
    """Returns a number as the text that the model sees of it. Anything else stays as it is."""
    return as_text(whole_floats_as_ints(value)) if isinstance(value, int | float | Decimal) else value


def whole_floats_as_ints(value: Any) -> Any:
    """Replaces each 4.0 with 4, at any depth. Parquet and Arrow store 4 as 4.0 if another row has 2.5 in its place."""
    if isinstance(value, dict):
        return {key: whole_floats_as_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [whole_floats_as_ints(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
        return int(value)
    return value


def without_nulls(value: Any) -> Any:
    """Drops the keys whose value is null, at any depth. Parquet and Arrow give each object the keys of all others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def without_columnar_artifacts(value: Any) -> Any:
    """Returns a nested value without the nulls and the floats that Parquet or Arrow may have put into it."""
    return whole_floats_as_ints(without_nulls(value))


def as_flag(value: Any) -> bool | float | None:
    """Returns a boolean or a number, also from the text of a CSV cell. Returns None for anything else, and for NaN."""
    if isinstance(value, str):
        word = value.strip().lower()
        if word in _BOOLEANS:
            return _BOOLEANS[word]
        with suppress(ValueError):
            value = float(value)
    return value if isinstance(value, int | float) and not is_nan(value) else None


def is_nan(value: Any) -> bool:
    """Whether the value is NaN, which pandas writes for an empty cell."""
    return bool(value != value)


def common_prefix(first: str, second: str) -> str:
    """Returns the text with which both begin."""
    for index, (first_character, second_character) in enumerate(zip(first, second, strict=False)):
        if first_character != second_character:
            return first[:index]
    return first[: len(second)]


def decode_nested(value: Any) -> Any:
    """Returns the list or the object that a CSV cell holds as text. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(UserError):
            return parse_json(value, "")
    return value


def parse_json(text: str, where: str) -> Any:
    """Parses JSON, or a list or a dict in Python's spelling, which is what pandas writes into a CSV cell."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
            if isinstance(value, list | dict):
                return value
        raise UserError(one_line(f"{where} is not valid JSON: {error}", 300)) from None
