"""Names the files of a hub model that we need. Repositories often hold the same weights in several other formats."""

from typing import Any

CODE = "*.py"
_WEIGHTS = "*.safetensors"
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")


def patterns(*, weights: bool = True, code: bool = False) -> dict[str, Any]:
    """Returns keyword arguments for `snapshot_download`."""
    allowed = list(_SMALL_FILES)
    if weights:
        allowed.append(_WEIGHTS)
    if code:
        allowed.append(CODE)
    return {"allow_patterns": allowed, "ignore_patterns": ["*/*"]}
