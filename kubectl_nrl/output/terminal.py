"""Prints and formats text. Text from runs is data: it may neither steer the terminal nor be read as markup."""

import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from nrl_api.redaction.ansi import ANSI_SEQUENCE

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def sanitize(text: str) -> str:
    """Returns the text without colours, with plain line feeds, and with other control characters escaped."""
    plain = re.sub(ANSI_SEQUENCE, _drop_colour, text)
    plain = plain.replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], plain)


def _drop_colour(sequence: re.Match[str]) -> str:
    """Drops a colour code. Any other escape sequence stays, to be shown escaped."""
    return "" if sequence[0].endswith("m") else sequence[0]


def say(text: str, end: str = "\n") -> None:
    """Prints sanitized text to standard output."""
    print(sanitize(text), end=end, flush=True)


def note(text: str) -> None:
    """Prints sanitized text to standard error."""
    print(sanitize(text), file=sys.stderr, flush=True)


def confirm(question: str) -> bool:
    """Asks the user for a yes. The end of the input is a no."""
    print(f"{sanitize(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        note("")
    return answer.strip().lower() in ("y", "yes")


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """Returns the rows in aligned columns. Each cell takes one line, and None is shown as a dash."""
    cells = [[_cell_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell_text(value: object) -> str:
    return "-" if value is None else " ".join(sanitize(str(value)).split())


def duration(seconds: float) -> str:
    """Returns the time in its two largest units, such as `1h30m`."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    if hours:
        return f"{hours}h{minutes}m"
    if minutes:
        return f"{minutes}m{seconds}s"
    return f"{seconds}s"


def age(timestamp: str) -> str:
    """Returns the time since an ISO timestamp, as a duration."""
    return duration((datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds())


def size(count: float) -> str:
    """Returns a count of bytes in decimal units, such as `2.5 kB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            decimals = 0 if unit == "B" else 1
            return f"{count:.{decimals}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def indented(text: str, indent: str = "  ") -> str:
    """Indents every line, so that no line of a run's text can pass for a heading of ours."""
    return "\n".join(indent + line for line in sanitize(text).split("\n"))


def chart(values: Sequence[float], height: int = 6, width: int = 60) -> str:
    """Returns a bar chart whose axis goes from the least value to the greatest."""
    low = min(values)
    high = max(values)
    half_span = high / 2 - low / 2  # Halves cannot overflow.
    if half_span:
        bar_eighths = [1 + round((value / 2 - low / 2) / half_span * (8 * height - 1)) for value in values]
    else:
        bar_eighths = [4] * len(values)
        height = 1
    bar_width = min(3, max(1, width // len(values)))
    labels = {0: f"{low:.4g}", height - 1: f"{high:.4g}"}
    margin = max(map(len, labels.values()))
    lines = []
    for row in reversed(range(height)):
        label = labels.get(row, "").rjust(margin)
        axis = "┤" if row in labels else "│"
        bars = "".join(_EIGHTHS[min(8, max(0, eighths - 8 * row))] * bar_width for eighths in bar_eighths)
        lines.append(f"{label} {axis}{bars}".rstrip())
    return "\n".join(lines)
