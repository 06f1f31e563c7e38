"""report.html: one file that loads nothing and runs nothing."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from html import escape
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from rlmesh.console import printable
from rlmesh.report.charts import Runs, curve_names, curves, timeline

_KEPT_STEPS, _KEPT_GROUPS, _KEPT_EPISODES, _KEPT_CHARACTERS = 16, 8, 16, 3000
_KEPT_IMAGES = 8
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1080px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; overflow-wrap: anywhere } h2 { font-size: 17px; margin: 22px 0 8px }
summary { cursor: pointer; padding: 3px 0; overflow-wrap: anywhere }
details details { margin-left: 20px }
table { border-collapse: collapse; width: 100%; margin: 6px 0 12px }
th, td { text-align: left; vertical-align: top; padding: 4px 10px; border-top: 1px solid #8884 }
td:last-child { width: 65% } small { opacity: .7 }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }
img { margin: 6px 6px 0 0; outline: 1px solid #8884 }
.up { color: #009e73 } .down { color: #d55e00 }
.warning { border-left: 4px solid #e69f00; padding: 4px 10px; background: #e69f0022 }
</style>"""


class GroupSections:
    """A bounded choice of a run's groups: evenly spaced steps, and always the newest."""

    def __init__(self) -> None:
        self.sections: dict[int, str] = {}
        self._stride = 1

    def add(self, step: int, lines: Iterable[dict[str, Any]]) -> None:
        """`lines` are the step's in episodes.jsonl."""
        self._make_room()
        episodes = (line for line in lines if not line["sequence"])
        groups = groupby(episodes, key=lambda line: line["group"])
        shown = "".join(_group(list(group)) for _, group in islice(groups, _KEPT_GROUPS))
        self.sections[step] = f"<details><summary>Step {step:d}</summary>{shown}</details>"

    @staticmethod
    def up_to(
        last_step: int, lines_of: Callable[[int], Iterable[dict[str, Any]]]
    ) -> "GroupSections":
        """Return the choice after so many steps, having read only the steps that are in it."""
        groups = GroupSections()
        for step in range(1, last_step + 1):
            groups._make_room()
            groups.sections[step] = ""
        chosen = GroupSections()
        for step in groups.sections:
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # a damaged line
                lines = iter(lines_of(step))
                if first := next(lines, None):
                    chosen.add(step, chain([first], lines))
        chosen._stride = groups._stride
        return chosen

    def _make_room(self) -> None:
        if len(self.sections) >= _KEPT_STEPS:
            self._stride *= 2
        self.sections = {
            n: html for n, html in self.sections.items() if (n - 1) % self._stride == 0
        }


def write_page(
    file: Path,
    runs: Runs,
    groups: GroupSections | None,
    warnings: Sequence[str] = (),
    scaling: str = "",
) -> None:
    title, (main, others) = as_text(", ".join(runs)), curve_names(runs)
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>"]
    parts += [f'<p class="warning">{as_text(warning)}</p>' for warning in warnings]
    parts += [curves(runs, main) if main else "<p>No step has ended yet.</p>"]
    if others:
        parts.append(f"<details><summary>More metrics</summary>{curves(runs, others)}</details>")
    for name, metrics in runs.items():
        if chart := timeline(metrics):
            parts.append(f"<h2>Time{f' in {as_text(name)}' * (len(runs) > 1)}</h2>{chart}")
    parts.append(scaling)
    if groups is not None and groups.sections:
        parts.append(
            f"<h2>Groups</h2><small>Up to {_KEPT_GROUPS} a step; see episodes.jsonl</small>"
        )
        parts += reversed(groups.sections.values())
    new = file.with_name(f".{file.name}.new")
    new.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")
    new.replace(file)


def _group(episodes: list[dict[str, Any]]) -> str:
    first, rewards = episodes[0], [e["reward"] for e in episodes if e["reward"] is not None]
    prompt = first["messages"][: first["prompt_messages"]]
    spread = f"rewards {min(rewards):.3g} to {max(rewards):.3g}" if rewards else "no reward"
    task = f"{first['task']}, " if first["task"] else ""
    heading = f"{task}row {first['row']}, {spread}: {' '.join(prompt[-1]['content'].split())[:90]}"
    rows = "".join(map(_row, episodes[:_KEPT_EPISODES]))
    columns = "<tr><th>Reward<th>Advantage<th>Finish<th>Completion"
    images = "".join(map(_thumbnail, first.get("images", [])[:_KEPT_IMAGES]))
    body = f"{images and f'<div>{images}</div>'}{_messages(prompt)}<table>{columns}{rows}</table>"
    return f"<details><summary>{as_text(heading)}</summary>{body}</details>"


def _thumbnail(image: dict[str, str]) -> str:
    name, data = as_text(image["name"]), escape(image.get("thumbnail", ""))
    return f'<img alt="{name}" title="{name}" src="data:image/jpeg;base64,{data}">'


def _row(episode: dict[str, Any]) -> str:
    named = episode["rewards"].items() if len(episode["rewards"]) > 1 else ()
    parts = "".join(f"<br><small>{as_text(name)} {_number(value)}</small>" for name, value in named)
    advantage, turns = episode["advantage"], episode["messages"][episode["prompt_messages"] :]
    direction = "" if not advantage else "up" if advantage > 0 else "down"
    is_unused = advantage is None and episode["reward"] is not None  # resampling passed it over
    shown = "not used" if is_unused else _number(advantage)
    verdicts = episode.get("verdicts", {}).items()
    turns += [{"role": f"verdict of {name}", "content": text} for name, text in verdicts]
    return (
        f'<tr><td>{_number(episode["reward"])}{parts}<td class="{direction}">{shown}'
        f"<td>{as_text(episode['finish'])}<td>{_messages(turns)}"
    )


def _messages(messages: list[dict[str, Any]]) -> str:
    parts, limit = [], max(_KEPT_CHARACTERS // max(len(messages), 1), 200)
    for message in messages:
        calls = message.get("tool_calls") or ()
        texts = {
            "reasoning": message.get("reasoning_content"),
            message["role"]: message["content"],
            "calls": "\n".join(
                json.dumps(call.get("function", call), default=str) for call in calls
            ),
        }
        shown = {label: str(text) for label, text in texts.items() if text}
        for label, text in shown.items():
            if len(text) > limit:
                gap = f"\n[{len(text) - limit:,} more characters]\n"
                text = text[: limit // 2] + gap + text[-limit // 2 :]
            is_plain = len(messages) == len(shown) == 1 and label == "assistant"
            parts.append(
                f"<small>{as_text(label)}</small>" * (not is_plain)
                + f"<pre>\n{as_text(text)}</pre>"
            )
    return "".join(parts)


def _number(value: float | None) -> str:
    return "left out" if value is None else f"{value:.3g}"


def as_text(text: str) -> str:
    return escape("\t".join(map(printable, text.split("\t"))))
