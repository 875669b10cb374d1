"""Reads a path that was typed or pasted into the browser."""

import os
from pathlib import Path

from nrl_api.errors import UserError


def parse_typed_path(text: str) -> Path:
    """Returns the absolute path. No shell has read the text, so this removes its quotes and expands ~."""
    if "\0" in text:
        raise UserError("a path cannot hold a NUL character")
    unquoted = text.strip().strip("'\"")
    return Path(os.path.abspath(os.path.expanduser(unquoted)))  # noqa: PTH100, PTH111 - these never raise
