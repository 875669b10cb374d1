"""Names the files of a hub model that we need. Repositories often hold the same weights in several other formats."""

from typing import Any

# Both are keyword arguments for `snapshot_download`.
PATTERNS: dict[str, Any] = {
    "allow_patterns": ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"],
    "ignore_patterns": ["*/*"],
}
WITHOUT_WEIGHTS = PATTERNS | {"ignore_patterns": ["*/*", "*.safetensors"]}
