"""Recognizes credentials by their form, where nobody has told us their values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

MAX_LENGTH = 4096  # The longest credential with its prefix. A private key of 4,096 bits has 3,300 characters.
_MAX_PREFIX_LENGTH = 300


@dataclass(frozen=True)
class TokenForm:
    """A public prefix, followed by a secret run of characters."""

    prefix: str  # A regular expression. One that begins with plain text is searched for far more quickly.
    characters: str
    shortest: int
    followed_by: str = ""

    @property
    def pattern(self) -> str:
        """Returns a regular expression whose only group is the secret part."""
        longest = MAX_LENGTH - _MAX_PREFIX_LENGTH
        return f"{self.prefix}({self.characters}{{{self.shortest},{longest}}}+){self.followed_by}"

    @cached_property
    def complete(self) -> re.Pattern[bytes]:
        return re.compile(self.pattern.encode())

    @cached_property
    def unfinished(self) -> re.Pattern[bytes]:
        return re.compile(rf"{self.prefix}({self.characters}++)\Z".encode())


_ALPHANUMERIC = "[A-Za-z0-9]"
_WORD = r"[-\w]"
# The tokens that services issue with a prefix of their own.
PREFIXED_TOKENS = (
    TokenForm("hf_", _ALPHANUMERIC, 30),
    TokenForm("A[KS]IA", "[A-Z0-9]", 16),
    TokenForm("gh[pousr]_", _ALPHANUMERIC, 30),
    TokenForm("AIza", _WORD, 35),
    TokenForm(r"sk-(?<!\wsk-)", _WORD, 20),  # Not the end of "task-".
    *(TokenForm(prefix, _WORD, 20) for prefix in ("github_pat_", "glpat-", "xox[a-z]-", "nvapi-", "wandb_v1_")),
)
_FORMS = (
    *PREFIXED_TOKENS,
    TokenForm(r"eyJ(?<![-\w]eyJ)", r"[-\w.]", 30),  # A JSON Web Token.
    TokenForm(r"earer (?<=[Bb]earer )", r"[-\w.~+/=]", 20),
    TokenForm(r"://[^\s/:@]{0,256}:", r"[^\s/@]", 1, followed_by="(?=@)"),  # A password in a URL.
    TokenForm(r"sig=(?<=[?&]sig=)", r"[-\w%+/=]", 16),  # Of a signed URL.
    TokenForm(r"Signature=(?<=[-?&]Signature=)", r"[-\w%+/=~]", 16),
    TokenForm("-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----", r"[\w+/=\s\\]", 64),
)


def secret_spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of the secret part of each credential."""
    for form in _FORMS:
        for match in form.complete.finditer(data):
            yield match.span(1)


def undecided(data: bytes) -> int:
    """Returns how many of the last bytes could yet turn out to be the secret part of a credential."""
    end = data[-MAX_LENGTH:]
    matches = (form.unfinished.search(end) for form in _FORMS)
    return max((len(match[1]) for match in matches if match), default=0)
