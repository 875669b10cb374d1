"""Draws the measurements that have a peer, as bars."""

from html import escape
from statistics import median

from nrl_api.schema.base import Json

_ROW_HEIGHT = 44
_LABEL_WIDTH = 330
_MAX_BAR_WIDTH = 300


def svg(measurements: list[Json]) -> str:
    """Returns the chart. Each pair of bars has its own scale."""
    compared = [measurement for measurement in measurements if measurement["theirs"]]
    shapes = []
    for row, measurement in enumerate(compared):
        top = 8 + row * _ROW_HEIGHT
        sides = (("nrl", measurement["ours"], "#2f7ed8"), (measurement["peer"], measurement["theirs"], "#a0a0a0"))
        scale = _MAX_BAR_WIDTH / max(median(values) for _, values, _ in sides)
        shapes.append(
            f'<text x="{_LABEL_WIDTH - 10}" y="{top + 21}" text-anchor="end">{escape(measurement["what"])}</text>'
        )
        for index, (name, values, colour) in enumerate(sides):
            bar_top = top + 17 * index
            width = median(values) * scale
            label = escape(f"{median(values):.3g} {measurement['unit']}, {name}")
            shapes.append(f'<rect x="{_LABEL_WIDTH}" y="{bar_top}" width="{width:.0f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{_LABEL_WIDTH + width + 6:.0f}" y="{bar_top + 12}">{label}</text>')
    frame = f'width="860" height="{_ROW_HEIGHT * len(compared) + 8}" font-family="sans-serif" font-size="13"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *shapes, "</svg>\n"])
