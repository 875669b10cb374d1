"""The errors that users see, and helpers that word them."""

import difflib
import math
from collections.abc import Iterable


class UserError(Exception):
    """One or more faults that the user can mend. Each is one line, and is shown without a traceback."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "; ".join(self.problems)


class SetupError(UserError):
    """A fault in the image or the pod, and not in the run's inputs."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is most likely a misspelling of, if any is close."""
    by_lower_case = {name.lower(): name for name in choices}
    matches = difflib.get_close_matches(word.lower().replace("_", ""), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns the end of a message about an unknown word: the nearest choice, or else all of them."""
    names = list(dict.fromkeys(choices))
    if name := nearest(word, names):
        return f"did you mean {name}?"
    return f"choose from {', '.join(names)}"


def either(values: Iterable[object]) -> str:
    """Joins the values as in "1, 2 or 4"."""
    *leading, last = map(str, values)
    return f"{', '.join(leading)} or {last}" if leading else last


def divisors(*numbers: int) -> list[int]:
    """Returns the numbers that divide all of `numbers`, in ascending order."""
    common = math.gcd(*numbers)
    return [size for size in range(1, common + 1) if common % size == 0]


def one_line(text: str, limit: int = 1000) -> str:
    """Returns the text with all whitespace as single spaces, shortened to `limit` characters."""
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"
