"""Output. Text from runs is data: it may neither steer the terminal nor be read as markup."""

import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from nrl_api.redaction.ansi import strip_ansi

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def sanitize(text: str) -> str:
    plain = strip_ansi(text).replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], plain)


def say(text: str, end: str = "\n") -> None:
    print(sanitize(text), end=end, flush=True)


def note(text: str) -> None:
    print(sanitize(text), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [[" ".join(sanitize("-" if cell is None else str(cell)).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s")]
    first = next((index for index, (amount, _) in enumerate(parts) if amount), 3)
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2])


def age(timestamp: str) -> str:
    return duration((datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds())


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def indented(text: str, indent: str = "  ") -> str:
    """Every line, so that none can pass for a heading of ours."""
    return "\n".join(indent + line for line in sanitize(text).split("\n"))


def chart(values: Sequence[float], height: int = 6, width: int = 60) -> str:
    """Bars from the least value to the greatest, which label the axis."""
    low = min(values)
    high = max(values)
    span = high / 2 - low / 2  # In halves, which cannot overflow.
    levels = [1 + round((value / 2 - low / 2) / span * (8 * height - 1)) if span else 4 for value in values]
    rows = height if span else 1
    each = min(3, max(1, width // len(values)))
    labels = {0: f"{low:.4g}", rows - 1: f"{high:.4g}"}
    margin = max(map(len, labels.values()))
    lines = (
        f"{labels.get(row, ''):>{margin}} {'┤' if row in labels else '│'}"
        + "".join(_EIGHTHS[min(8, max(0, level - 8 * row))] * each for level in levels)
        for row in reversed(range(rows))
    )
    return "\n".join(line.rstrip() for line in lines)
