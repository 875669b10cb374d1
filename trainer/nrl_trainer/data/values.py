"""A cell's value, spelled in one way whichever format or writer the file came from."""

import ast
import json
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from nrl_api.errors import UserError, one_line

_LARGEST_EXACT = 2**53  # Above this, a float is not the integer that it seems to be.
_BOOLEANS = {"true": True, "false": False}


def as_text(value: Any) -> Any:
    """A number as a CSV file would have it. Anything else stays as it is."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    return format(number, "f") if (number := Decimal(str(value))).is_finite() else None


def for_the_model(value: Any) -> Any:
    """A number as the text that the model sees of it. Anything else stays as it is."""
    return as_text(with_integers(value)) if isinstance(value, int | float | Decimal) else value


def with_integers(value: Any) -> Any:
    """With 4 for each 4.0. Parquet and Arrow store 4 as 4.0 if another row has 2.5 in its place."""
    if isinstance(value, dict):
        return {key: with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT else value


def without_nulls(value: Any) -> Any:
    """Without the keys whose value is null. Parquet and Arrow give each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def without_columnar_artifacts(value: Any) -> Any:
    """A nested value without what a columnar format may have added to it."""
    return with_integers(without_nulls(value))


def as_flag(value: Any) -> bool | float | None:
    """A boolean or a number, also from the text of a CSV cell. It is None for anything else."""
    if isinstance(value, str):
        if value.strip().lower() in _BOOLEANS:
            return _BOOLEANS[value.strip().lower()]
        with suppress(ValueError):
            value = float(value)
    return value if isinstance(value, int | float) and value == value else None


def nested(value: Any) -> Any:
    """The list or the object that a CSV cell holds as text. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(UserError):
            return parsed(value, "")
    return value


def parsed(text: str, place: str) -> Any:
    """JSON, or Python's own spelling, which is what pandas writes into a CSV cell."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
            if isinstance(value, list | dict):
                return value
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
        raise UserError(one_line(f"{place} is not valid JSON: {error}", 300)) from None
