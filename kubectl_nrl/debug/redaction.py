"""Takes secrets out of objects and logs: by where they stand, by what they are called, and by how they look."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kubectl_nrl.output import terminal
from nrl_api.redaction.secret_names import NAME, SECRET_NAME
from nrl_api.redaction.token_patterns import PREFIXED_TOKENS

MARK = "[redacted]"
_QUOTED = r"""\\?"[^"\n]*"|'[^'\n]*'"""
_VALUE = rf"(?:{_QUOTED}|(?:(?:bearer|basic|token) +)?\S+)"
# Each keeps its first group.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----(?:.{0,20000}?-----END [A-Z ]*PRIVATE KEY-----|[\w+/=\s]*)",
        r"(://)(?:[^\s/]{1,512}|[^\s/:@]{0,256}:[^\s@]{1,256})(?=@)",
        r"(?i)([?&](?:sig|key|[-\w]{0,30}signature)=)[^\s&]+",
        rf"""(?i)({NAME}\\?["']?[ \t]*[=:][ \t]*){_VALUE}""",
        rf"""(?i)(--[-\w.]{{0,60}}?(?:{NAME}|(?<=--)key|(?<=--)pass)(?:["'],[ \t]*|[ \t]+))(?!--){_VALUE}""",
        r"(?i)(\bbearer +)[-\w.~+/=]{8,}",
        *(f"(){form.pattern}" for form in PREFIXED_TOKENS),
        r"()(?<![-\w])eyJ[-\w]{8,}\.[-\w]{8,}\.[-\w]*",
    )
]
_COMMANDS = ("entrypoint", "command", "args")
_LINES = ("tail", "lastLines")
_SHORTEST = 4  # Of a secret that is looked for everywhere. Shorter text stands in every line.
_SHORTEST_UNNAMED = 8


class Redactor:
    def __init__(self, spec: object) -> None:
        """What `spec` gives to the run's variables and secret arguments is also taken out wherever it is repeated."""
        found = {form for value in _secrets(spec) for form in (value, json.dumps(value)[1:-1], *value.splitlines())}
        self._known = sorted((each for each in found if len(each.strip()) >= _SHORTEST), key=len, reverse=True)

    def text(self, text: str) -> str:
        text = terminal.sanitize(text)  # A colour may stand between a name and its value.
        for secret in self._known:
            text = text.replace(secret, MARK)
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{MARK}", text)
        return text

    def document(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            hidden = {"value": MARK} if "name" in value and "value" in value else {}
            return {k: self.document(v, str(k)) for k, v in value.items() if k != "managedFields"} | hidden
        if isinstance(value, list) and key in _LINES:  # A private key spans several.
            return self.text("\n".join(map(str, value))).splitlines()
        if isinstance(value, list):
            starts = dict(_secret_arguments(value)) if key in _COMMANDS else {}
            return [
                each[: starts[at]] + MARK if at in starts else self.document(each, key) for at, each in enumerate(value)
            ]
        if not isinstance(value, str):
            return value
        if SECRET_NAME.search(key):
            return MARK
        if value.lstrip().startswith(("{", "[")):  # Annotations hold whole specs.
            with suppress(ValueError):
                return json.dumps(self.document(json.loads(value)))
        return self.text(value)


def _secret_arguments(command: list[Any]) -> Iterator[tuple[int, int]]:
    """The index of each, and where in it the secret begins."""
    for at, (before, argument) in enumerate(zip(["", *command], command, strict=False)):
        if not isinstance(before, str) or not isinstance(argument, str):
            continue
        name, equals, _ = argument.partition("=")
        if re.fullmatch(r"-[-\w.]+", before) and SECRET_NAME.search(before) and not argument.startswith("--"):
            yield at, 0
        elif equals and re.fullmatch(r"[-+\w.]+", name) and SECRET_NAME.search(f"-{name}"):
            yield at, len(name) + 1


def _secrets(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        name = value.get("name")
        given = value.get("value")
        if isinstance(name, str) and isinstance(given, str):
            yield from [given] if len(given) >= _SHORTEST_UNNAMED or SECRET_NAME.search(f"-{name}") else []
        for field, each in value.items():
            yield from _secrets(each, field)
    elif isinstance(value, list):
        yield from (value[at][start:] for at, start in _secret_arguments(value) if key in _COMMANDS)
        for each in value:
            yield from _secrets(each)
    elif isinstance(value, str) and SECRET_NAME.search(key):
        yield value
