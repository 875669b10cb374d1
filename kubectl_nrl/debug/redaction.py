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
# A pattern's first group is kept, and the rest of its match is redacted.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----(?:.{0,20000}?-----END [A-Z ]*PRIVATE KEY-----|[\w+/=\s]*)",
        r"(://)(?:[^\s/]{1,512}|[^\s/:@]{0,256}:[^\s@]{1,256})(?=@)",
        r"(?i)([?&](?:sig|key|[-\w]{0,30}signature)=)[^\s&]+",
        rf"""(?i)({NAME}\\?["']?[ \t]*[=:][ \t]*){_VALUE}""",
        rf"""(?i)(--[-\w.]{{0,60}}?(?:{NAME}|(?<=--)key|(?<=--)pass)(?:["'],[ \t]*|[ \t]+))(?!--){_VALUE}""",
        r"(?i)(\bbearer +)[-\w.~+/=]{8,}",
        *(f"(){token.pattern}" for token in PREFIXED_TOKENS),
        r"()(?<![-\w])eyJ[-\w]{8,}\.[-\w]{8,}\.[-\w]*",
    )
]
_COMMAND_KEYS = ("entrypoint", "command", "args")
_LOG_LINES_KEYS = ("tail", "lastLines")
_MIN_SECRET_LENGTH = 4  # Of a secret that is searched for everywhere. Shorter text occurs in every line.
_MIN_UNNAMED_SECRET_LENGTH = 8  # Of a variable's value that counts as a secret whatever the variable's name is.


class Redactor:
    """Redacts text and documents. Values of the spec's variables and secret arguments are redacted everywhere."""

    def __init__(self, spec: object) -> None:
        spellings = set()
        for secret in _secrets_in(spec):
            json_escaped = json.dumps(secret)[1:-1]
            spellings |= {secret, json_escaped, *secret.splitlines()}
        long_enough = [spelling for spelling in spellings if len(spelling.strip()) >= _MIN_SECRET_LENGTH]
        self._spec_secrets = sorted(long_enough, key=len, reverse=True)

    def text(self, text: str) -> str:
        """Returns the text with its secrets replaced by `MARK`."""
        text = terminal.sanitize(text)  # A colour may stand between a name and its value.
        for secret in self._spec_secrets:
            text = text.replace(secret, MARK)
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{MARK}", text)
        return text

    def document(self, value: Any, key: str = "") -> Any:
        """Returns a redacted copy of a JSON value. `key` is the name of the field that holds it."""
        if isinstance(value, dict):
            return self._redact_mapping(value)
        if isinstance(value, list):
            return self._redact_list(value, key)
        if not isinstance(value, str):
            return value
        if SECRET_NAME.search(key):
            return MARK
        if value.lstrip().startswith(("{", "[")):  # Annotations hold whole specs.
            with suppress(ValueError):
                return json.dumps(self.document(json.loads(value)))
        return self.text(value)

    def _redact_mapping(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        redacted = {key: self.document(value, str(key)) for key, value in mapping.items() if key != "managedFields"}
        if "name" in mapping and "value" in mapping:  # This is the shape of an environment variable.
            redacted["value"] = MARK
        return redacted

    def _redact_list(self, items: list[Any], key: str) -> list[Any]:
        if key in _LOG_LINES_KEYS:  # A private key spans several lines.
            return self.text("\n".join(map(str, items))).splitlines()
        redacted = [self.document(item, key) for item in items]
        if key in _COMMAND_KEYS:
            for index, start in _secret_arguments(items):
                redacted[index] = items[index][:start] + MARK
        return redacted


def _secret_arguments(command: list[Any]) -> Iterator[tuple[int, int]]:
    """Yields the index of each argument that holds a secret, and the offset in it at which the secret starts."""
    for index, (previous, argument) in enumerate(zip(["", *command], command, strict=False)):
        if not isinstance(previous, str) or not isinstance(argument, str):
            continue
        name, equals, _ = argument.partition("=")
        if re.fullmatch(r"-[-\w.]+", previous) and SECRET_NAME.search(previous) and not argument.startswith("--"):
            yield index, 0
        elif equals and re.fullmatch(r"[-+\w.]+", name) and SECRET_NAME.search(f"-{name}"):
            yield index, len(name) + 1


def _secrets_in(value: Any, key: str = "") -> Iterator[str]:
    """Yields the texts in a spec that may be secrets."""
    if isinstance(value, dict):
        if _is_secret_variable(value):
            yield value["value"]
        for field, item in value.items():
            yield from _secrets_in(item, field)
    elif isinstance(value, list):
        if key in _COMMAND_KEYS:
            for index, start in _secret_arguments(value):
                yield value[index][start:]
        for item in value:
            yield from _secrets_in(item)
    elif isinstance(value, str) and SECRET_NAME.search(key):
        yield value


def _is_secret_variable(mapping: dict[str, Any]) -> bool:
    name = mapping.get("name")
    value = mapping.get("value")
    if not isinstance(name, str) or not isinstance(value, str):
        return False
    return len(value) >= _MIN_UNNAMED_SECRET_LENGTH or bool(SECRET_NAME.search(f"-{name}"))
