"""Finds the image that a row names in `sandbox.imageColumn`."""

from collections.abc import Iterable, Mapping
from typing import Any

from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.data.table import column_key


def image_columns(settings: SandboxPoolSpec | None, columns: Iterable[str]) -> list[str]:
    """Returns those of the columns that are a spelling of `imageColumn`."""
    if not settings or not settings.image_column:
        return []
    wanted_key = column_key(settings.image_column)
    return [column for column in columns if column_key(column) == wanted_key]


def row_image(settings: SandboxPoolSpec | None, row: Mapping[str, Any]) -> str | None:
    """Returns the row's image, or None if it gets the pool's own."""
    return next((row[column] for column in image_columns(settings, row) if row[column]), None)
