"""Shows text as plain text. Streamlit reads Markdown in nearly all else: labels, headings, alerts and captions."""

import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import streamlit as st

from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui.background import CachedResult
from kubectl_nrl.ui.tone import Tone

_T = TypeVar("_T")
PERCENT_COLUMN = st.column_config.ProgressColumn(min_value=0, max_value=100, format="%.0f%%")


def load_styles() -> None:
    st.html(Path(__file__).with_name("style.css"))


def line(text: str, tone: Tone = "") -> None:
    st.html(f'<p class="nrl {tone}">{html.escape(sanitize(text))}</p>')


def lines(texts: Iterable[str], tone: Tone = "") -> None:
    for text in texts:
        line(text, tone)


def code_block(text: str, language: str | None = None, *, wrap: bool = True) -> None:
    st.code(sanitize(text), language=language, wrap_lines=wrap)


def table(rows: Sequence[Mapping[str, object]], **settings: Any) -> Any:
    """Draws a table, and returns what `st.dataframe` does, which holds the user's selection."""
    cells = [{name: sanitize(cell) if isinstance(cell, str) else cell for name, cell in row.items()} for row in rows]
    return st.dataframe(cells, hide_index=True, placeholder="", **settings)


def value_or_notice(result: CachedResult[_T], waiting_message: str | None = None) -> _T | None:
    """Returns a result's value. If there is none or it may be stale, it also draws a line that says why."""
    if result.error and result.value is None:
        line(result.error, "problem")
    elif result.error:
        line(f"This may be out of date: {result.error}", "problem")
    elif result.value is None and waiting_message:
        line(waiting_message, "quiet")
    return result.value
