"""Curves. Names are values in a chart's data, never part of its specification."""

from collections.abc import Mapping
from typing import Any

import streamlit as st

from kubectl_nrl.terminal import harmless
from kubectl_nrl.ui.pages import plain
from nrl_operator.curves import Curve, Curves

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


def panels(drawn: Mapping[str, Panel], *, names: list[str] | None = None) -> None:
    """With `names`, each has the same colour in every panel."""
    some = {title: curves for title, curves in drawn.items() if curves}
    with st.grid(3, min_column_width=300):
        for title, curves in some.items():
            with st.container(border=True, gap=None):
                plain.line(title, "heading")
                _lines(curves, names or list(curves), legend=bool(names) or list(curves) != [title])


def caveats(curves: Curves, run: str = "") -> None:
    where = f"{run}: " if run else ""
    if curves.every > 1:
        plain.line(f"{where}The run is long, so one step in {curves.every} is read.", "quiet")
    if curves.damaged:
        plain.line(f"{where}Lines that are no valid row were left out: {curves.damaged}.", "warning")


def stack(curves: Panel) -> None:
    value = {"field": "value", "type": "quantitative", "title": "seconds", "stack": "zero"}
    encoding = {"x": _STEP, "y": value, "color": _colour(list(curves), columns=8), "tooltip": _TOOLTIP}
    mark = {"type": "area" if max(len(each.steps) for each in curves.values()) > 1 else "bar", "opacity": 0.85}
    st.vega_lite_chart(_points(curves), {"mark": mark, "encoding": encoding}, height=300, alt="Seconds of each step")


def _lines(curves: Panel, names: list[str], *, legend: bool) -> None:
    value = {
        "type": "quantitative",
        "title": None,
        "scale": {"zero": False},
        "axis": {"format": ".4~g", "tickCount": 4},
    }
    dotted = max(len(each.steps) for each in curves.values()) <= _DOTS
    layers = [
        {
            "mark": {"type": "area", "opacity": 0.15},
            "encoding": {"y": value | {"field": "low"}, "y2": {"field": "high"}},
        },
        {"mark": {"type": "line", "strokeWidth": 1.6}, "encoding": {"y": value | {"field": "value"}}},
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
        "encoding": {"x": _STEP, "color": _colour(names, columns=3 * legend)},
    }
    st.vega_lite_chart(_points(curves), chart, height=_HEIGHT)


def _colour(names: list[str], *, columns: int) -> dict[str, Any]:
    """With no `columns`, there is no legend."""
    scale = {"domain": list(map(harmless, names)), "range": _COLOURS}
    key = {
        "orient": "bottom",
        "title": None,
        "columns": columns,
        "labelLimit": 110,
        "symbolOpacity": 1,
        "symbolSize": 60,
        "offset": 2,
        "padding": 0,
    }
    return {"field": "name", "type": "nominal", "scale": scale, "legend": key if columns else None}


def _points(curves: Panel) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {key: [] for key in ("name", "step", "value", "low", "high")}
    for name, curve in curves.items():
        more: tuple[list[Any], ...] = (
            [harmless(name)] * len(curve.steps),
            curve.steps,
            curve.means,
            curve.lows,
            curve.highs,
        )
        for column, values in zip(columns.values(), more, strict=True):
            column += values
    return columns
