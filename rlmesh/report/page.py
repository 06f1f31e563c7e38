"""Write report.html, a single file that loads nothing and runs no script."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from html import escape
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from rlmesh.console import printable
from rlmesh.report.charts import Changes, Runs, curve_names, curves, timeline

_MAX_STEPS = 16  # whose groups are shown
_MAX_GROUPS = 8  # of a step
_MAX_EPISODES = 16  # of a group
_MAX_MESSAGES = 60  # of a prompt or of an episode, half from each end
_MAX_CALLS = 16  # of a message
_MAX_IMAGES = 8  # of a prompt
_MAX_CHARACTERS = 3000  # shared between the messages of a prompt or of an episode
_MIN_CHARACTERS = 200  # of a message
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
.held-out { table-layout: fixed } .held-out td { width: auto } .held-out details { margin: 0 }
.held-out summary { padding: 0; font-size: 13px } .note { font-size: 13px; opacity: .7 }
li { overflow-wrap: anywhere }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }
.message { margin: 3px 0; padding: 1px 8px 3px; border-left: 3px solid #8886; background: #8881 }
.message.assistant { border-color: #0072b2; background: #0072b218 }
.message.tool { margin-left: 20px } .message.result { border-color: #cc79a7 }
img { margin: 6px 6px 0 0; outline: 1px solid #8884 }
.up { color: #009e73 } .down { color: #d55e00 }
.warning { border-left: 4px solid #e69f00; padding: 4px 10px; background: #e69f0022 }
</style>"""


class GroupSections:
    """The HTML of some steps' groups: those of evenly spaced steps, and always of the newest.

    Whenever there are too many steps, every second one is dropped.
    """

    def __init__(self) -> None:
        self.sections: dict[int, str] = {}  # by step
        self._stride = 1

    def add(self, step: int, lines: Iterable[dict[str, Any]]) -> None:
        """Add the first groups of the newest step, given that step's lines of episodes.jsonl."""
        self._make_room()
        episodes = (line for line in lines if not line["sequence"])
        groups = islice(groupby(episodes, key=lambda line: line["group"]), _MAX_GROUPS)
        shown = "".join(_group_html(list(group)) for _, group in groups)
        self.sections[step] = f"<details><summary>Step {step:d}</summary>{shown}</details>"

    @staticmethod
    def up_to(
        last_step: int, lines_of: Callable[[int], Iterable[dict[str, Any]]]
    ) -> "GroupSections":
        """Return the sections as they are after `last_step`, reading only the steps they show."""
        outline = GroupSections()
        for step in range(1, last_step + 1):
            outline._make_room()
            outline.sections[step] = ""
        result = GroupSections()
        for step in outline.sections:
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # a damaged line
                lines = iter(lines_of(step))
                if first := next(lines, None):
                    result.add(step, chain([first], lines))
        result._stride = outline._stride
        return result

    def _make_room(self) -> None:
        """Drop the steps that are off the stride, which doubles first if the page is full."""
        if len(self.sections) >= _MAX_STEPS:
            self._stride *= 2
        self.sections = {
            step: html for step, html in self.sections.items() if (step - 1) % self._stride == 0
        }


def write_page(
    file: Path,
    runs: Runs,
    groups: GroupSections | None,
    warnings: Sequence[str] = (),
    scaling_html: str = "",
    held_out_html: str = "",
    changes: Changes | None = None,
) -> None:
    """Write the report of one or more runs. A reader never sees a half-written file."""
    title = escape_text(", ".join(runs))
    main_names, other_names = curve_names(runs)
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>"]
    parts += [f'<p class="warning">{escape_text(warning)}</p>' for warning in warnings]
    charts = curves(runs, main_names, changes) if main_names else "<p>No step has ended yet.</p>"
    parts += [charts, _changes_html(changes or {})]
    if other_names:
        charts = curves(runs, other_names, changes)
        parts.append(f"<details><summary>More metrics</summary>{charts}</details>")
    parts.append(held_out_html)
    for name, metrics in runs.items():
        if chart := timeline(metrics):
            heading = f"Time in {escape_text(name)}" if len(runs) > 1 else "Time"
            parts.append(f"<h2>{heading}</h2>{chart}")
    parts.append(scaling_html)
    if groups is not None and groups.sections:
        parts.append(
            f"<h2>Groups</h2><small>Up to {_MAX_GROUPS} a step; see episodes.jsonl</small>"
        )
        parts += reversed(groups.sections.values())
    draft = file.with_name(f".{file.name}.new")
    draft.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")
    draft.replace(file)


def escape_text(text: str) -> str:
    """Return HTML that shows `text` as it is, with control characters but tabs spelled out."""
    return escape("\t".join(map(printable, text.split("\t"))))


def excerpt(episode: dict[str, Any]) -> str:
    """Return the beginning of the last message of an episode's prompt, on one line."""
    return " ".join(episode["messages"][episode["prompt_messages"] - 1]["content"].split())[:90]


def prompt_html(episode: dict[str, Any]) -> str:
    """Return the images and the messages of an episode's prompt."""
    thumbnails = "".join(map(_thumbnail_html, episode.get("images", [])[:_MAX_IMAGES]))
    images = f"<div>{thumbnails}</div>" if thumbnails else ""
    return images + messages_html(episode["messages"][: episode["prompt_messages"]])


def turns_html(episode: dict[str, Any]) -> str:
    """Return all that follows an episode's prompt, with its result and its judges' verdicts."""
    turns = episode["messages"][episode["prompt_messages"] :]
    if "result" in episode:
        turns.append({"role": "result", "content": _as_text(episode["result"])})
    for name, verdict in episode.get("verdicts", {}).items():
        turns.append({"role": f"verdict of {name}", "content": verdict})
    return messages_html(turns)


def reward_html(episode: dict[str, Any]) -> str:
    """Return an episode's total reward, with each function's own if there are several."""
    reward = _format_score(episode["reward"])
    if len(episode["rewards"]) > 1:
        for name, value in episode["rewards"].items():
            reward += f"<br><small>{escape_text(name)} {_format_score(value)}</small>"
    return reward


def _changes_html(changes: Changes) -> str:
    """Return the list of changed settings, which the curves mark with dashed lines."""
    items = [
        escape_text(f"After step {step}{f' of {run}' if len(changes) > 1 else ''}: {text}")
        for run, texts in changes.items()
        for step, text in texts.items()
    ]
    listed = "".join(f"<li>{item}" for item in items)
    return f"<p>The dashed lines mark changed settings.</p><ul>{listed}</ul>" if items else ""


def _group_html(episodes: list[dict[str, Any]]) -> str:
    """Return a folding section with a group's prompt, and a table of its episodes."""
    first = episodes[0]
    rewards = [episode["reward"] for episode in episodes if episode["reward"] is not None]
    reward_range = f"rewards {min(rewards):.3g} to {max(rewards):.3g}" if rewards else "no reward"
    task = f"{first['task']}, " if first["task"] else ""
    heading = f"{task}row {first['row']}, {reward_range}: {excerpt(first)}"
    columns = "<tr><th>Reward<th>Advantage<th>Finish<th>Completion"
    rows = "".join(map(_episode_html, episodes[:_MAX_EPISODES]))
    body = f"{prompt_html(first)}<table>{columns}{rows}</table>"
    return f"<details><summary>{escape_text(heading)}</summary>{body}</details>"


def _thumbnail_html(image: dict[str, str]) -> str:
    name = escape_text(image["name"])
    data = escape(image.get("thumbnail", ""))
    return f'<img alt="{name}" title="{name}" src="data:image/jpeg;base64,{data}">'


def _episode_html(episode: dict[str, Any]) -> str:
    """Return a table row with an episode's rewards, advantage, finish, turns and verdicts."""
    needs_no_reward = episode["advantage"] is not None and not episode["rewards"]
    reward = "none" if needs_no_reward else reward_html(episode)
    advantage = episode["advantage"]
    direction = ""
    if advantage:
        direction = "up" if advantage > 0 else "down"
    is_unused = advantage is None and episode["reward"] is not None  # resampling passed it over
    advantage_text = "not used" if is_unused else _format_score(advantage)
    return (
        f'<tr><td>{reward}<td class="{direction}">{advantage_text}'
        f"<td>{escape_text(episode['finish'])}<td>{turns_html(episode)}"
    )


def messages_html(messages: list[dict[str, Any]]) -> str:
    """Return the messages as a conversation. A lone answer gets no label and no frame."""
    max_characters = max(_MAX_CHARACTERS // max(len(messages), 1), _MIN_CHARACTERS)
    blocks = []
    for message in messages:
        role = message["role"]
        parts = _labelled_parts(message)
        is_lone_answer = len(messages) == 1 and [label for label, _ in parts] == ["assistant"]
        html = ""
        for label, text in parts:
            if not is_lone_answer:
                html += f"<small>{escape_text(label[:100])}</small>"
            html += f"<pre>\n{escape_text(cut_middle(text, max_characters))}</pre>"
        kind = role if role in ("assistant", "tool", "result") else ""
        blocks.append(html if is_lone_answer else f'<div class="message {kind}">{html}</div>')
    if len(blocks) > _MAX_MESSAGES:
        note = f'<div class="note">{len(blocks) - _MAX_MESSAGES:,} more messages</div>'
        blocks[_MAX_MESSAGES // 2 : -_MAX_MESSAGES // 2] = [note]
    return "".join(blocks)


def _labelled_parts(message: dict[str, Any]) -> list[tuple[str, str]]:
    """Return a message's reasoning, its text and its tool calls, as far as it has them."""
    speaker = message["role"]
    if speaker == "tool" and message.get("name"):
        speaker = f"{message['name']} returns"
    texts = {"reasoning": message.get("reasoning_content"), speaker: message["content"]}
    parts = [(label, str(text)) for label, text in texts.items() if text]
    for call in (message.get("tool_calls") or [])[:_MAX_CALLS]:
        function = call.get("function", call)
        parts.append((f"calls {function.get('name')}", _arguments_text(function.get("arguments"))))
    return parts or [(speaker, "")]


def _arguments_text(arguments: Any) -> str:
    """Return a line for each argument. A text keeps its own lines, so that code can be read."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return _as_text(arguments)
    return "\n".join(f"{name}: {_as_text(value)}" for name, value in arguments.items())


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def cut_middle(text: str, max_characters: int) -> str:
    """Return the start and the end of a long text, with a note of how much is missing."""
    if len(text) <= max_characters:
        return text
    note = f"\n[{len(text) - max_characters:,} more characters]\n"
    return text[: max_characters // 2] + note + text[-max_characters // 2 :]


def _format_score(value: float | None) -> str:
    return "left out" if value is None else f"{value:.3g}"
