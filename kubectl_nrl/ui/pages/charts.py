"""Draws metrics with Vega-Lite. Names are values in a chart's data, never part of its specification."""

import html
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import streamlit as st

from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui.pages import plain
from nrl_operator.transfer.curves import Curve, Curves

# These metrics are always drawn, under these titles.
MAIN_TITLES = {
    "reward": "Reward",
    "loss": "Loss",
    "kl": "KL",
    "entropy": "Entropy",
    "replyTokens": "Response length, in tokens",
}
_HEIGHT = 200
_MAX_MARKED_POINTS = 40  # A short curve has its points marked, since a line through one alone would not show.
_COLOURS = ["#2f7ed8", "#f28e2b", "#2ca25f", "#e15759", "#9c6ade", "#17becf", "#c9a100", "#e377c2", "#8c8c8c"]
# Once the colours are used up, they come again in the next style: CSS's name for it, Vega's dashes, an area's alpha.
_LINE_STYLES = [("solid", [1, 0], "e0"), ("dashed", [6, 3], "80"), ("dotted", [2, 3], "40")]
_STEP_AXIS = {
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

ChartCurves = Mapping[str, Curve]  # The curves of one chart, by their names in its legend.


class _Style(NamedTuple):
    colour: str
    line: str
    dashes: list[int]
    fill: str


def line_charts(curves_by_title: Mapping[str, ChartCurves], *, names: list[str] | None = None) -> None:
    """Draws a grid of charts. With `names`, each has the same colour in every chart, and one legend serves them all."""
    if names:
        _legend(names, "shared")
    with st.grid(3, min_column_width=300):
        for title, curves in curves_by_title.items():
            if not curves:
                continue
            with st.container(border=True, gap=None):
                plain.line(title, "heading")
                _line_chart(curves, names or list(curves))
                if not names and list(curves) != [title]:
                    _legend(list(curves))


def caveats(curves: Curves, run_name: str = "") -> None:
    """Says so if the curves were downsampled, or if rows were left out of them."""
    prefix = f"{run_name}: " if run_name else ""
    if curves.every > 1:
        plain.line(f"{prefix}The run is long, so one step in {curves.every} is read.", "quiet")
    if curves.damaged:
        plain.line(f"{prefix}Lines that are no valid row were left out: {curves.damaged}.", "warning")


def stacked_seconds(curves: ChartCurves) -> None:
    """Draws the phases of each step as stacked areas, or as a bar if there is only one step."""
    names = list(curves)
    fills = [_style(index).fill for index in range(len(names))]
    encoding = {
        "x": _STEP_AXIS,
        "y": {"field": "value", "type": "quantitative", "title": "seconds", "stack": "zero"},
        "color": _scale_by_name(names, fills),
        "tooltip": _TOOLTIP,
    }
    mark = {"type": "area" if _max_points(curves) > 1 else "bar", "opacity": 1}
    st.vega_lite_chart(
        _to_columns(curves), {"mark": mark, "encoding": encoding}, height=300, alt="Seconds of each step"
    )
    _legend(names, "areas")


def _line_chart(curves: ChartCurves, names: list[str]) -> None:
    """Draws each curve's means as a line, within a band from its lows to its highs."""
    value_axis = {
        "type": "quantitative",
        "title": None,
        "scale": {"zero": False},
        "axis": {"format": ".4~g", "tickCount": 4},
    }
    dashes = [_style(index).dashes for index in range(len(names))]
    if _max_points(curves) <= _MAX_MARKED_POINTS:
        point_mark = {"type": "circle", "size": 22, "opacity": 1}
    else:
        point_mark = {"type": "circle", "size": 90, "opacity": 0}  # Unseen, it still carries the tooltip.
    layers = [
        {
            "mark": {"type": "area", "opacity": 0.15},
            "encoding": {"y": value_axis | {"field": "low"}, "y2": {"field": "high"}},
        },
        {
            "mark": {"type": "line", "strokeWidth": 1.6},
            "encoding": {"y": value_axis | {"field": "value"}, "strokeDash": _scale_by_name(names, dashes)},
        },
        {
            "mark": point_mark,
            "encoding": {"y": value_axis | {"field": "value"}, "tooltip": _TOOLTIP},
        },
    ]
    chart = {
        "padding": {"top": 10, "bottom": 1, "left": 1, "right": 4},
        "layer": layers,
        "encoding": {"x": _STEP_AXIS, "color": _scale_by_name(names, _COLOURS)},
    }
    st.vega_lite_chart(_to_columns(curves), chart, height=_HEIGHT)


def _max_points(curves: ChartCurves) -> int:
    return max(len(curve.steps) for curve in curves.values())


def _style(index: int) -> _Style:
    style_index, colour_index = divmod(index, len(_COLOURS))
    line, dashes, alpha = _LINE_STYLES[style_index % len(_LINE_STYLES)]
    colour = _COLOURS[colour_index]
    return _Style(colour, line, dashes, fill=colour + alpha)


def _scale_by_name(names: list[str], values: Sequence[object]) -> dict[str, Any]:
    """Returns an encoding that gives the curve of each name the value at the same index."""
    scale = {"domain": list(map(sanitize, names)), "range": values}
    return {"field": "name", "type": "nominal", "scale": scale, "legend": None}


def _legend(names: list[str], variant: Literal["", "shared", "areas"] = "") -> None:
    """Draws a legend in HTML, which wraps. Vega's own cuts names short, and takes its room from the curves."""
    entries = []
    for index, name in enumerate(names):
        style = _style(index)
        swatch = f"--colour: {style.colour}; --line: {style.line}; --fill: {style.fill}"
        entries.append(f'<li style="{swatch}">{html.escape(sanitize(name))}</li>')
    st.html(f'<ul class="nrl-legend {variant}">{"".join(entries)}</ul>')


def _to_columns(curves: ChartCurves) -> dict[str, list[Any]]:
    """Returns a chart's data, with a row for each point of each curve."""
    columns: dict[str, list[Any]] = {"name": [], "step": [], "value": [], "low": [], "high": []}
    for name, curve in curves.items():
        columns["name"] += [sanitize(name)] * len(curve.steps)
        columns["step"] += curve.steps
        columns["value"] += curve.means
        columns["low"] += curve.lows
        columns["high"] += curve.highs
    return columns
