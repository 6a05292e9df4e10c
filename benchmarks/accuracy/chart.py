"""Predicted against measured, as an SVG file with logarithmic axes."""

from math import ceil, floor, log10
from pathlib import Path

_SIDE, _MARGIN = 380, 56
_SHADES = (32, 48, 64)  # of lightness, in turn, so that neighbouring hues differ

Points = dict[str, list[tuple[float, float]]]  # by source: predicted and measured


def draw(path: Path, panels: dict[str, Points]) -> None:
    sources = sorted({source for points in panels.values() for source in points})
    colours = {source: f"hsl({360 * at // len(sources)},75%,{_SHADES[at % 3]}%)" for at, source in enumerate(sources)}
    width = len(panels) * (_SIDE + 2 * _MARGIN)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for number, (title, points) in enumerate(panels.items()):
        shift = f"translate({_MARGIN + number * (_SIDE + 2 * _MARGIN)} 30)"
        parts += [f'<g transform="{shift}">', *_panel(title, points, colours), "</g>"]
    for number, (source, colour) in enumerate(colours.items()):
        y = 40 + 18 * number
        parts.append(f'<circle cx="{width - 30}" cy="{y - 4}" r="4" fill="{colour}"/>')
        parts.append(f'<text x="{width - 20}" y="{y}">{source}</text>')
    size = f'width="{width + 110}" height="{_SIDE + 80}" font-family="sans-serif" font-size="12"'
    path.write_text("\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"]))


def _panel(title: str, points: Points, colours: dict[str, str]) -> list[str]:
    values = [log10(value) for pairs in points.values() for pair in pairs for value in pair]
    low, high = min(values) - 0.1, max(values) + 0.1

    def at(value: float) -> int:
        return round((log10(value) - low) / (high - low) * _SIDE)

    parts = [
        f'<text y="-10" font-weight="bold">{title}</text>',
        f'<path d="M0 0H{_SIDE}V{_SIDE}H0zM0 {_SIDE}L{_SIDE} 0" fill="none" stroke="#999"/>',
        f'<text x="{_SIDE // 2}" y="{_SIDE + 36}" text-anchor="middle">Measured</text>',
        f'<text transform="translate(-40 {_SIDE // 2}) rotate(-90)" text-anchor="middle">Predicted</text>',
    ]
    for tick in (10.0**power for power in range(ceil(low), floor(high) + 1)):
        parts.append(f'<path d="M{at(tick)} 0V{_SIDE}M0 {_SIDE - at(tick)}H{_SIDE}" stroke="#eee"/>')
        parts.append(f'<text x="{at(tick)}" y="{_SIDE + 16}" text-anchor="middle">{tick:g}</text>')
        parts.append(f'<text x="-6" y="{_SIDE - at(tick) + 4}" text-anchor="end">{tick:g}</text>')
    for source, pairs in sorted(points.items(), key=lambda item: -len(item[1])):
        dots = "".join(dict.fromkeys(f"M{at(measured)} {_SIDE - at(predicted)}h0" for predicted, measured in pairs))
        parts.append(
            f'<path d="{dots}" stroke="{colours[source]}" stroke-width="4" stroke-linecap="round" opacity=".7"/>'
        )
    return parts
