"""Draw the report's charts as SVG that needs no script and no style sheet."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from rlmesh.console import printable
from rlmesh.timing import PHASES
from rlmesh.types import WEIGHTS_DIGEST, Metrics

Runs = Mapping[str, Sequence[Metrics]]  # each run's lines of metrics, by its name
Changes = Mapping[str, Mapping[int, str]]  # the settings that changed, by run and by step

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
# The metrics whose names begin with these are shown first, in this order.
_MAIN_PREFIXES = (
    "reward",
    "eval_reward",
    "eval_pass",
    "loss",
    "eval_loss",
    "kl",
    "eval_kl",
    "entropy",
    "grad_norm",
    "logprob_gap",
    "mean_length",
    "eval_mean_length",
    "sampled_tokens",
)
_MAX_POINTS = 500  # of a curve
_MAX_DOTS = 60  # a curve with more points is only a line
_TIMELINE_STEPS = 20
_TEXT_STYLE = 'font-size="11" fill="currentColor"'
_DIGIT_WIDTH = 7.5  # at least that of any digit or sign in that style, in the usual fonts
_TITLE_CHARACTERS = 36  # of a line above a curve, in a monospace font


class _Bar(NamedTuple):
    """One phase of one step in the timeline."""

    lane: int  # the phase's index
    step: object
    start_s: float
    seconds: float


def curve_names(runs: Runs) -> tuple[list[str], list[str]]:
    """Return the names of the main metrics, and of the other ones that can be drawn."""
    lines = (line for metrics in runs.values() for line in metrics)
    names = dict.fromkeys(key for line in lines for key, value in line.items() if _is_number(value))
    drawn = [name for name in names if name not in ("step", WEIGHTS_DIGEST)]
    drawn = [name for name in drawn if not name.endswith("_started")]
    drawn = [name for name in drawn if not name.split("/")[0].endswith("_stderr")]
    untimed = [name for name in drawn if "second" not in name.split("/")[0]]
    main = [name for prefix in _MAIN_PREFIXES for name in untimed if name.startswith(prefix)]
    main = [name for name in main if not (name.startswith("eval_pass") and "/" in name)]
    return main, [name for name in drawn if name not in main]


def curves(runs: Runs, names: Sequence[str], changes: Changes | None = None) -> str:
    """Return a chart of each named metric over the steps, with a legend for several runs."""
    legend = ""
    if len(runs) > 1:
        entries = "".join(
            f'<span style="color:{_colour(index)}">&#9632;</span> {escape(name)} &nbsp; '
            for index, name in enumerate(runs)
        )
        legend = f"<p>{entries}</p>"
    charts = "".join(_curve(runs, name, changes or {}) for name in names)
    return f'{legend}<div style="display:flex;flex-wrap:wrap;gap:8px">{charts}</div>'


def timeline(metrics: Sequence[Metrics]) -> str:
    """Return a chart of when each phase ran in the last steps, or "" if no phase has a time."""
    bars = [
        _Bar(lane, line["step"], line[f"{phase}_started"] or 0, line[f"{phase}_seconds"] or 0)
        for line in metrics[-_TIMELINE_STEPS:]
        for lane, phase in enumerate(PHASES)
        if _is_number(line.get(f"{phase}_started"))
    ]
    if not bars:
        return ""
    first_s = min(bar.start_s for bar in bars)
    last_s = max(bar.start_s + bar.seconds for bar in bars)
    scale = 900 / ((last_s - first_s) or 1)
    parts = [
        f'<text x="0" y="{14 + 20 * lane}" {_TEXT_STYLE}>{phase}</text>'
        for lane, phase in enumerate(PHASES)
    ]
    for lane, step, start_s, seconds in bars:
        parts.append(
            f'<rect x="{70 + (start_s - first_s) * scale:.1f}" y="{2 + 20 * lane}" height="16" '
            f'width="{max(seconds * scale, 0.5):.1f}" fill="{_colour(lane)}">'
            f"<title>step {escape(str(step))}, {PHASES[lane]}: {seconds:.2f} s</title></rect>"
        )
    parts.append(f'<text x="70" y="118" {_TEXT_STYLE}>{first_s:.1f} s</text>')
    parts.append(f'<text x="970" y="118" text-anchor="end" {_TEXT_STYLE}>{last_s:.1f} s</text>')
    return _svg('viewBox="0 0 980 124" width="100%"', "timeline", parts)


def replica_chart(name: str, changes: Sequence[tuple[float, int, int]], seconds: float) -> str:
    """Return a step chart of a pool's size over `seconds`.

    Each change is its time, the size before it, and the size after it.
    """
    max_count = max(max(before, after) for _, before, after in changes)
    _, first_count, _ = changes[0]
    _, _, last_count = changes[-1]
    corners = [(70.0, first_count)]
    for time_s, before, after in changes:
        x = 110 + 820 * _fraction(time_s, 0, seconds)
        corners += [(x, before), (x, after)]
    corners.append((970, last_count))
    line = " ".join(f"{x:.1f},{74 - 56 * _fraction(n, 0, max_count):.1f}" for x, n in corners)
    parts = [
        f'<text x="70" y="11" {_TEXT_STYLE}>{escape(name)}</text>',
        f'<text x="62" y="22" text-anchor="end" {_TEXT_STYLE}>{max_count}</text>',
        f'<text x="62" y="78" text-anchor="end" {_TEXT_STYLE}>0</text>',
        f'<text x="930" y="90" text-anchor="end" {_TEXT_STYLE}>{seconds:.0f} s</text>',
        f'<polyline points="{line}" fill="none" stroke="{_colour(0)}" stroke-width="1.5"/>',
    ]
    return _svg('viewBox="0 0 980 94" width="100%"', f"replicas of {name}", parts)


def _curve(runs: Runs, name: str, changes: Changes) -> str:
    """Return the chart of one metric, with a line for each run.

    A dot has a bar of one standard error each way, and a dashed line marks a change of settings.
    """
    series = [_points(metrics, name) for metrics in runs.values()]
    kind, slash, part = name.partition("/")
    stderrs = [
        dict(_points(metrics, f"{kind}_stderr{slash}{part}")) if len(points) <= _MAX_DOTS else {}
        for metrics, points in zip(runs.values(), series, strict=True)
    ]
    steps = [step for points in series for step, _ in points]
    ends = [
        value + sign * errors.get(step, 0)
        for points, errors in zip(series, stderrs, strict=True)
        for step, value in points
        for sign in (-1, 1)
    ]
    first_step = min(steps)
    last_step = max(steps)
    low = min(ends)
    high = max(ends)
    labels = _axis_labels(low, high)
    left = max(48, 6 + _DIGIT_WIDTH * max(map(len, labels)))

    def x_of(step: float) -> str:
        return f"{left + (252 - left) * _fraction(step, first_step, last_step):.1f}"

    def y_of(value: float) -> str:
        return f"{142 - 104 * _fraction(value, low, high):.1f}"

    parts = [
        _title(name),
        f'<path d="M{left} 34V144H252" fill="none" stroke="currentColor" opacity=".3"/>',
        f'<text x="{left}" y="158" {_TEXT_STYLE}>{first_step:.0f}</text>',
        f'<text x="252" y="158" text-anchor="end" {_TEXT_STYLE}>step {last_step:.0f}</text>',
    ]
    for label, y in zip(labels, (144, 42) if high > low else (94,), strict=True):
        parts.append(f'<text x="{left - 4}" y="{y}" text-anchor="end" {_TEXT_STYLE}>{label}</text>')
    for index, (run, points, errors) in enumerate(zip(runs, series, stderrs, strict=True)):
        colour = _colour(index)
        for changed_step, text in changes.get(run, {}).items():
            if first_step <= changed_step <= last_step:
                parts.append(
                    f'<path d="M{x_of(changed_step)} 34V144" stroke="{colour}" opacity=".6" '
                    f'stroke-dasharray="3"><title>{escape(printable(text))}</title></path>'
                )
        line = " ".join(f"{x_of(step)},{y_of(value)}" for step, value in points)
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        for step, value in points if len(points) <= _MAX_DOTS else ():
            tip = f"step {step:.0f}: {value:.6g}"
            if error := errors.get(step):
                tip += f" +/- {error:.3g}"
                bar = f"M{x_of(step)} {y_of(value - error)}V{y_of(value + error)}"
                parts.append(f'<path d="{bar}" stroke="{colour}" opacity=".5"/>')
            parts.append(
                f'<circle cx="{x_of(step)}" cy="{y_of(value)}" r="2.5" fill="{colour}">'
                f"<title>{tip}</title></circle>"
            )
    return _svg('width="260" height="164"', name, parts)


def _title(name: str) -> str:
    """Return a curve's name on up to two lines. A longer one is shortened, and whole in its tip."""
    lines = textwrap.wrap(printable(name), _TITLE_CHARACTERS)
    if len(lines) > 2:
        lines = [lines[0], f"...{printable(name)[3 - _TITLE_CHARACTERS :]}"]
    spans = "".join(
        f'<tspan x="2" y="{y}">{escape(line)}</tspan>'
        for line, y in zip(lines, (12, 25)[2 - len(lines) :], strict=True)
    )
    tip = escape(printable(name))
    style = f'font-family="monospace" font-weight="700" {_TEXT_STYLE}'
    return f"<text {style}><title>{tip}</title>{spans}</text>"


def _axis_labels(low: float, high: float) -> list[str]:
    """Return the texts of an axis's ends, with enough digits to differ. Equal ends get one."""

    def text(value: float, digits: int) -> str:
        return f"{value:,.0f}" if 10**digits <= abs(value) < 1e6 else f"{value:.{digits}g}"

    if low == high:
        return [text(low, 3)]
    digits = next((n for n in range(3, 7) if text(low, n) != text(high, n)), 7)
    return [text(low, digits), text(high, digits)]


def _svg(size: str, label: str, parts: list[str]) -> str:
    return f'<svg {size} role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'


def _points(metrics: Sequence[Metrics], name: str) -> list[tuple[float, float]]:
    """Return a metric's (step, value) points. A long run gets the means of neighbouring steps."""
    points = [
        (line["step"] or 0, line[name] or 0) for line in metrics if _is_number(line.get(name))
    ]
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    bins = (points[start : start + size] for start in range(0, len(points), size))
    return [(bin_[-1][0], sum(value for _, value in bin_) / len(bin_)) for bin_ in bins]


def _fraction(value: float, low: float, high: float) -> float:
    """Return where `value` lies between `low` (0) and `high` (1), or 0.5 if those are equal."""
    return (value - low) / (high - low) if high > low else 0.5


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
