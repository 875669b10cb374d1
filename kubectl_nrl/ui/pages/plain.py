"""Shows text as text. Streamlit reads Markdown in nearly all else: labels, headings, alerts and captions."""

import html
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import streamlit as st

from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui.background import CachedResult

_T = TypeVar("_T")
Tone = Literal["", "title", "heading", "quiet", "good", "warning", "problem", "fault", "passage"]
PERCENT = st.column_config.ProgressColumn(min_value=0, max_value=100, format="%.0f%%")


def style() -> None:
    st.html(Path(__file__).with_name("style.css"))


def line(text: str, tone: Tone = "") -> None:
    st.html(f'<p class="nrl {tone}">{html.escape(sanitize(text))}</p>')


def lines(texts: Iterable[str], tone: Tone = "") -> None:
    for text in texts:
        line(text, tone)


def block(text: str, language: str | None = None, *, wrap: bool = True) -> None:
    st.code(sanitize(text), language=language, wrap_lines=wrap)


def table(rows: Sequence[Mapping[str, object]], **settings: Any) -> Any:
    cells = [{name: sanitize(cell) if isinstance(cell, str) else cell for name, cell in row.items()} for row in rows]
    return st.dataframe(cells, hide_index=True, placeholder="", **settings)


def value_of(latest: CachedResult[_T], waiting: str | None = None) -> _T | None:
    """Says why there is none, or why it may be old."""
    if latest.error:
        line(latest.error if latest.value is None else f"This may be out of date: {latest.error}", "problem")
    elif latest.value is None and waiting:
        line(waiting, "quiet")
    return latest.value
