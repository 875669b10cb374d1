"""The figures that have a peer, as bars."""

from html import escape
from statistics import median

from nrl_api.schema.base import Json

_ROW = 44
_LEFT = 330
_LONGEST = 300


def svg(figures: list[Json]) -> str:
    """Each pair of bars has its own scale."""
    compared = [each for each in figures if each["theirs"]]
    shapes = []
    for row, figure in enumerate(compared):
        top = 8 + row * _ROW
        sides = (("nrl", figure["ours"], "#2f7ed8"), (figure["peer"], figure["theirs"], "#a0a0a0"))
        scale = _LONGEST / max(median(values) for _, values, _ in sides)
        shapes.append(f'<text x="{_LEFT - 10}" y="{top + 21}" text-anchor="end">{escape(figure["what"])}</text>')
        for at, (name, values, colour) in enumerate(sides):
            y = top + 17 * at
            width = median(values) * scale
            label = escape(f"{median(values):.3g} {figure['unit']}, {name}")
            shapes.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{_LEFT + width + 6:.0f}" y="{y + 12}">{label}</text>')
    frame = f'width="860" height="{_ROW * len(compared) + 8}" font-family="sans-serif" font-size="13"'
    ground = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', ground, *shapes, "</svg>\n"])
