"""ANSI escape sequences, such as colour codes, which programs also print where there is no terminal."""

import re

ANSI_SEQUENCE = r"\x1b\[[0-9;]{0,64}[A-Za-z]"  # Bounded, so that a search takes linear time.
_ANSI_SEQUENCE = re.compile(ANSI_SEQUENCE)


def strip_ansi(text: str) -> str:
    """Returns the text without its escape sequences."""
    return _ANSI_SEQUENCE.sub("", text)
