"""Draw held-out accuracy against seconds, as an SVG file that a README can show."""

import math
from collections.abc import Mapping
from html import escape

Curve = list[tuple[float, float]]  # seconds, and the accuracy after them

_COLOURS = ("#0072b2", "#d55e00")
_X_LABEL = "seconds from the start of the process"
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 610, 40, 270


def accuracy_plot(curves: Mapping[str, Curve], title: str) -> str:
    """Return a plot of up to two named curves. A dashed line marks where the second one ends."""
    points = [point for curve in curves.values() for point in curve]
    times = _ticks(max(seconds for seconds, _ in points))
    accuracies = _ticks(max(accuracy for _, accuracy in points))

    def x_of(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * seconds / times[-1], 1)

    def y_of(accuracy: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * accuracy / accuracies[-1], 1)

    parts = [
        '<rect width="640" height="320" fill="white"/>',
        f'<text x="{_LEFT}" y="22" font-weight="700">{escape(title)}</text>',
        f'<text x="{x_of(times[-1] / 2)}" y="310" text-anchor="middle">{_X_LABEL}</text>',
    ]
    for seconds in times:
        parts.append(f'<text x="{x_of(seconds)}" y="290" text-anchor="middle">{seconds:g}</text>')
    for accuracy in accuracies:
        y = y_of(accuracy)
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="48" y="{y + 4}" text-anchor="end">{100 * accuracy:g}%</text>')
    for index, (name, curve) in enumerate(curves.items()):
        colour = _COLOURS[index]
        corners = [(x_of(seconds), y_of(accuracy)) for seconds, accuracy in curve]
        line = " ".join(f"{x},{y}" for x, y in corners)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in corners]
        if index:
            dashed = f'stroke="{colour}" stroke-dasharray="4"'
            parts.append(f'<path d="M{_LEFT} {corners[-1][1]}H{corners[-1][0]}" {dashed}/>')
        place = f'x="{_RIGHT}" y="{_BOTTOM - 26 + 18 * index}" text-anchor="end"'
        parts.append(f'<text {place} fill="{colour}">{escape(name)}</text>')
    size = 'viewBox="0 0 640 320" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>\n'


def _ticks(largest: float) -> list[float]:
    """Return at most seven round numbers, from 0 to at least `largest`."""
    largest = largest or 1
    unit = 10 ** math.floor(math.log10(largest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= largest)
    return [step * index for index in range(math.ceil(largest / step) + 1)]
