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


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    by_folded = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower().replace("_", ""), by_folded, n=1, cutoff=0.7)
    if nearest:
        return f"did you mean {by_folded[nearest[0]]}?"
    return f"choose from {', '.join(by_folded.values())}"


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
