"""Curves. Names are values in a chart's data, never part of its specification."""

import html
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import streamlit as st

from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui.pages import plain
from nrl_operator.transfer.curves import Curve, Curves

MAIN = {
    "reward": "Reward",
    "loss": "Loss",
    "kl": "KL",
    "entropy": "Entropy",
    "replyTokens": "Response length, in tokens",
}
_HEIGHT = 200
_DOTS = 40  # Up to so many points are marked, or one alone would not show.
_COLOURS = ["#2f7ed8", "#f28e2b", "#2ca25f", "#e15759", "#9c6ade", "#17becf", "#c9a100", "#e377c2", "#8c8c8c"]
# Once the colours are used up, they come again in the next style: CSS's name for it, Vega's dashes, an area's alpha.
_STYLES = [("solid", [1, 0], "e0"), ("dashed", [6, 3], "80"), ("dotted", [2, 3], "40")]
_STEP = {
    "field": "step",
    "type": "quantitative",
    "title": None,
    "axis": {"tickMinStep": 1, "format": ",d", "tickCount": 5},
}
_TOOLTIP = [
    {"field": "name"},
    {"field": "step", "type": "quantitative"},
    {"field": "value", "type": "quantitative", "format": ".4~g"},
]

Panel = Mapping[str, Curve]


class _Style(NamedTuple):
    colour: str
    line: str
    dashes: list[int]
    fill: str


def panels(drawn: Mapping[str, Panel], *, names: list[str] | None = None) -> None:
    """With `names`, each has the same colour in every panel, and one legend serves them all."""
    some = {title: curves for title, curves in drawn.items() if curves}
    if names:
        _legend(names, "shared")
    with st.grid(3, min_column_width=300):
        for title, curves in some.items():
            with st.container(border=True, gap=None):
                plain.line(title, "heading")
                _lines(curves, names or list(curves))
                if not names and list(curves) != [title]:
                    _legend(list(curves))


def caveats(curves: Curves, run: str = "") -> None:
    where = f"{run}: " if run else ""
    if curves.every > 1:
        plain.line(f"{where}The run is long, so one step in {curves.every} is read.", "quiet")
    if curves.damaged:
        plain.line(f"{where}Lines that are no valid row were left out: {curves.damaged}.", "warning")


def stack(curves: Panel) -> None:
    value = {"field": "value", "type": "quantitative", "title": "seconds", "stack": "zero"}
    names = list(curves)
    fills = [_style(index).fill for index in range(len(names))]
    encoding = {"x": _STEP, "y": value, "color": _by_name(names, fills), "tooltip": _TOOLTIP}
    mark = {"type": "area" if max(len(each.steps) for each in curves.values()) > 1 else "bar", "opacity": 1}
    st.vega_lite_chart(_points(curves), {"mark": mark, "encoding": encoding}, height=300, alt="Seconds of each step")
    _legend(names, "areas")


def _lines(curves: Panel, names: list[str]) -> None:
    value = {
        "type": "quantitative",
        "title": None,
        "scale": {"zero": False},
        "axis": {"format": ".4~g", "tickCount": 4},
    }
    dotted = max(len(each.steps) for each in curves.values()) <= _DOTS
    dashes = [_style(index).dashes for index in range(len(names))]
    layers = [
        {
            "mark": {"type": "area", "opacity": 0.15},
            "encoding": {"y": value | {"field": "low"}, "y2": {"field": "high"}},
        },
        {
            "mark": {"type": "line", "strokeWidth": 1.6},
            "encoding": {"y": value | {"field": "value"}, "strokeDash": _by_name(names, dashes)},
        },
        {
            "mark": {"type": "circle", "size": 22, "opacity": 1}
            if dotted
            else {"type": "circle", "size": 90, "opacity": 0},
            "encoding": {"y": value | {"field": "value"}, "tooltip": _TOOLTIP},
        },
    ]
    chart = {
        "padding": {"top": 10, "bottom": 1, "left": 1, "right": 4},
        "layer": layers,
        "encoding": {"x": _STEP, "color": _by_name(names, _COLOURS)},
    }
    st.vega_lite_chart(_points(curves), chart, height=_HEIGHT)


def _style(index: int) -> _Style:
    lap, position = divmod(index, len(_COLOURS))
    line, dashes, alpha = _STYLES[lap % len(_STYLES)]
    return _Style(_COLOURS[position], line, dashes, fill=_COLOURS[position] + alpha)


def _by_name(names: list[str], values: Sequence[object]) -> dict[str, Any]:
    scale = {"domain": list(map(sanitize, names)), "range": values}
    return {"field": "name", "type": "nominal", "scale": scale, "legend": None}


def _legend(names: list[str], variant: Literal["", "shared", "areas"] = "") -> None:
    """It is HTML, which wraps. Vega's own legend cuts names short, and takes its room from the curves."""
    entries = []
    for index, name in enumerate(names):
        style = _style(index)
        swatch = f"--colour: {style.colour}; --line: {style.line}; --fill: {style.fill}"
        entries.append(f'<li style="{swatch}">{html.escape(sanitize(name))}</li>')
    st.html(f'<ul class="nrl-legend {variant}">{"".join(entries)}</ul>')


def _points(curves: Panel) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {key: [] for key in ("name", "step", "value", "low", "high")}
    for name, curve in curves.items():
        more: tuple[list[Any], ...] = (
            [sanitize(name)] * len(curve.steps),
            curve.steps,
            curve.means,
            curve.lows,
            curve.highs,
        )
        for column, values in zip(columns.values(), more, strict=True):
            column += values
    return columns
