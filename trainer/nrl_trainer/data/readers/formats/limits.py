"""Limits how long a row of a file may be. Tests of code and inline images make rows of tens of megabytes."""

from nrl_api.errors import UserError

MAX_ROW_LENGTH = 2**27  # In characters, or for Parquet and Arrow in bytes.
MAX_ROW_LINES = 10**6  # For CSV, whose reader takes them one by one.


def row_too_long(where: str, unit: str = "characters", other_hint: str = "") -> UserError:
    """Returns the error for a row past `MAX_ROW_LENGTH`."""
    hint = f"remove or shorten it{other_hint}"
    return UserError(f"{where}: a row may have at most {MAX_ROW_LENGTH:,} {unit}, and one here has more; {hint}")


class Utf8Buffer:
    """Gathers a long row as UTF-8. In a string, one emoji would make every character take four bytes."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, chunk: str) -> None:
        self._data += chunk.encode(errors="surrogatepass")

    def __str__(self) -> str:
        return self._data.decode(errors="surrogatepass")
