"""Curves and a timeline, as SVG that needs no script and no style sheet."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from rlmesh.timing import PHASES
from rlmesh.types import Metrics

Runs = Mapping[str, Sequence[Metrics]]  # by name

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
_MAIN = (
    "reward",
    "eval_reward",
    "eval_pass",
    "loss",
    "kl",
    "entropy",
    "grad_norm",
    "logprob_gap",
    "sampled_tokens",
)
_MAX_POINTS = 500
_TIMELINE_STEPS = 20
_TEXT = 'font-size="11" fill="currentColor"'


def curve_names(runs: Runs) -> tuple[list[str], list[str]]:
    """The metrics to look at first, and the others."""
    lines = (line for metrics in runs.values() for line in metrics)
    names = {k: None for line in lines for k, value in line.items() if _is_number(value)}
    drawn = [name for name in names if name != "step" and not name.endswith("_started")]
    main = [
        n
        for start in _MAIN
        for n in drawn
        if n.startswith(start) and "second" not in n.split("/")[0]
    ]
    return main, [name for name in drawn if name not in main]


def curves(runs: Runs, names: Sequence[str]) -> str:
    legend = "".join(
        f'<span style="color:{_colour(n)}">&#9632;</span> {escape(name)} &nbsp; '
        for n, name in enumerate(runs)
    )
    charts = "".join(_curve(runs, name) for name in names)
    return (
        f"<p>{legend}</p>" * (len(runs) > 1)
        + f'<div style="display:flex;flex-wrap:wrap;gap:8px">{charts}</div>'
    )


def timeline(metrics: Sequence[Metrics]) -> str:
    """A lane for each phase, over the last steps."""
    bars = [
        (lane, line["step"], line[f"{phase}_started"] or 0, line[f"{phase}_seconds"] or 0)
        for line in metrics[-_TIMELINE_STEPS:]
        for lane, phase in enumerate(PHASES)
        if _is_number(line.get(f"{phase}_started"))
    ]
    if not bars:
        return ""
    first, last = min(bar[2] for bar in bars), max(bar[2] + bar[3] for bar in bars)
    scale = 900 / ((last - first) or 1)
    parts = [
        f'<text x="0" y="{14 + 20 * lane}" {_TEXT}>{phase}</text>'
        for lane, phase in enumerate(PHASES)
    ]
    for lane, step, start, seconds in bars:
        parts.append(
            f'<rect x="{70 + (start - first) * scale:.1f}" y="{2 + 20 * lane}" height="16" '
            f'width="{max(seconds * scale, 0.5):.1f}" fill="{_colour(lane)}">'
            f"<title>step {escape(str(step))}, {PHASES[lane]}: {seconds:.2f} s</title></rect>"
        )
    parts.append(f'<text x="70" y="118" {_TEXT}>{first:.1f} s</text>')
    parts.append(f'<text x="970" y="118" text-anchor="end" {_TEXT}>{last:.1f} s</text>')
    return _svg('viewBox="0 0 980 124" width="100%"', "timeline", parts)


def staircase(name: str, changes: Sequence[tuple[float, int, int]], seconds: float) -> str:
    """A count that changes at some times, from one number to another."""
    most = max(max(before, after) for _, before, after in changes)
    corners = [(70.0, changes[0][1])]
    for when, before, after in changes:
        corners += [(110 + 820 * _share(when, 0, seconds), count) for count in (before, after)]
    corners.append((970, changes[-1][2]))
    line = " ".join(f"{x:.1f},{74 - 56 * _share(count, 0, most):.1f}" for x, count in corners)
    parts = [
        f'<text x="70" y="11" {_TEXT}>{escape(name)}</text>',
        f'<text x="62" y="22" text-anchor="end" {_TEXT}>{most}</text>',
        f'<text x="62" y="78" text-anchor="end" {_TEXT}>0</text>',
        f'<text x="930" y="90" text-anchor="end" {_TEXT}>{seconds:.0f} s</text>',
        f'<polyline points="{line}" fill="none" stroke="{_colour(0)}" stroke-width="1.5"/>',
    ]
    return _svg('viewBox="0 0 980 94" width="100%"', f"replicas of {name}", parts)


def _curve(runs: Runs, name: str) -> str:
    series = [_points(metrics, name) for metrics in runs.values()]
    steps, values = zip(*(point for points in series for point in points), strict=True)
    first, last, low, high = min(steps), max(steps), min(values), max(values)
    parts = [
        f'<text x="56" y="13" font-weight="700" {_TEXT}>{escape(name)}</text>',
        '<path d="M56 22V132H252" fill="none" stroke="currentColor" opacity=".3"/>',
        f'<text x="56" y="146" {_TEXT}>{first:g}</text>',
        f'<text x="252" y="146" text-anchor="end" {_TEXT}>step {last:g}</text>',
    ]
    digits = ".3g" if max(len(f"{value:.3g}") for value in (low, high)) < 9 else ".2g"
    for value, y in [(high, 30.0), (low, 132)] if high > low else [(low, 82)]:
        parts.append(f'<text x="52" y="{y}" text-anchor="end" {_TEXT}>{value:{digits}}</text>')
    for n, points in enumerate(series):
        places = [
            (56 + 196 * _share(step, first, last), 130 - 104 * _share(value, low, high))
            for step, value in points
        ]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{_colour(n)}" stroke-width="1.5"/>'
        )
        for (x, y), (step, value) in zip(places, points, strict=True) if len(points) <= 60 else ():
            parts.append(
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{_colour(n)}">'
                f"<title>step {step:g}: {value:.6g}</title></circle>"
            )
    return _svg('width="260" height="152"', name, parts)


def _svg(size: str, label: str, parts: list[str]) -> str:
    return f'<svg {size} role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'


def _points(metrics: Sequence[Metrics], name: str) -> list[tuple[float, float]]:
    """A long run is drawn as the means of neighbouring steps."""
    points = [
        (line["step"] or 0, line[name] or 0) for line in metrics if _is_number(line.get(name))
    ]
    size = -(-len(points) // _MAX_POINTS) or 1
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], sum(value for _, value in part) / len(part)) for part in parts]


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]
