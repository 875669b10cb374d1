"""The error that users see."""

import difflib
import math
from collections.abc import Iterable


class UserError(Exception):
    """Faults that the user can mend. Each is one line, and is shown without a traceback."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "; ".join(self.problems)


class SetupError(UserError):
    """The fault is in the image or the pod, and not in what the run was given."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower().replace("_", ""), by_folded, n=1, cutoff=0.7)
    return by_folded[close[0]] if close else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    names = list(dict.fromkeys(known))
    return f"did you mean {name}?" if (name := nearest(word, names)) else f"choose from {', '.join(names)}"


def either(values: Iterable[object]) -> str:
    """As in "1, 2 or 4"."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def divisors(*numbers: int) -> list[int]:
    """What divides all of `numbers`."""
    common = math.gcd(*numbers)
    return [size for size in range(1, common + 1) if common % size == 0]


def one_line(text: str, limit: int = 1000) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"
