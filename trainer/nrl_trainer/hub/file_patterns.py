"""Which files of a hub model we need. Repositories often hold the same weights in several other formats."""

from typing import Any

PATTERNS: dict[str, Any] = {
    "allow_patterns": ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"],
    "ignore_patterns": ["*/*"],
}
WITHOUT_WEIGHTS = PATTERNS | {"ignore_patterns": ["*/*", "*.safetensors"]}
