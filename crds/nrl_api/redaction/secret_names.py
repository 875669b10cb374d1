"""Recognizes a secret by what it is called, since people do put them in plain values."""

import re
from typing import Any

NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|[-_]pass|pwd|credentials?|auth|authorization|cookie"
    r"|(?:[-_.]|api|access|secret|private)key)"
)
SECRET_NAME = re.compile(rf"(?i){NAME}$")
HIDDEN = "(not recorded)"


def without_secrets(node: Any, key: str = "") -> Any:
    """Returns a spec for others to read: without the values of variables, or of arguments such as `api_key`."""
    if isinstance(node, dict):
        hidden = {"value": HIDDEN} if key == "env" and "value" in node else {}
        return {name: without_secrets(value, name) for name, value in node.items()} | hidden
    if isinstance(node, list):
        return [without_secrets(item, key) for item in node]
    return HIDDEN if isinstance(node, str) and SECRET_NAME.search(key) else node
