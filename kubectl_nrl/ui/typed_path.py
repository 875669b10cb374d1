"""A path as people paste it."""

import os
from pathlib import Path

from nrl_api.errors import UserError


def typed_path(text: str) -> Path:
    """No shell has read it, so quotes and ~ are still there."""
    if "\0" in text:
        raise UserError("a path cannot hold a NUL character")
    return Path(os.path.abspath(os.path.expanduser(text.strip().strip("'\""))))  # noqa: PTH100, PTH111 - these never raise
