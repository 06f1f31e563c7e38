"""The report's section with the same held-out rows' episodes, before and after training."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlmesh.report.page import (
    cut_middle,
    escape_text,
    excerpt,
    messages_html,
    prompt_html,
    reward_html,
    turns_html,
)
from rlmesh.store.episode_log import EpisodeLog
from rlmesh.types import Metrics

_MAX_ROWS = 12  # of each set
_MAX_ANSWER_CHARACTERS = 600
_Line = dict[str, Any]
_RowKey = tuple[str | None, str | None, int]  # its task, its set and its index


def held_out_section(log: EpisodeLog, metrics: Sequence[Metrics]) -> str:
    """Return a table for each set, of its first rows in the first evaluation and in the last.

    It is "" if the log has no evaluation of these metrics, as in a folder of an older release.
    """
    steps = [int(line["step"] or 0) for line in metrics if line.get("eval_episodes")]
    try:
        first_step = next((step for step in steps if any(log.lines_of(step))), None)
        if first_step is None:
            return ""
        shown = {step: _first_episodes(log, step) for step in sorted({first_step, steps[-1]})}
        return _section_html(shown)
    except FileNotFoundError:
        return ""
    except (ValueError, LookupError, TypeError, AttributeError):
        return f'<p class="warning">{log.file.name} is damaged, so its episodes are not shown.</p>'


def _first_episodes(log: EpisodeLog, step: int) -> dict[_RowKey, _Line]:
    """Return the first episode of each set's first rows."""
    episodes = {}
    num_rows = Counter[tuple[str | None, str | None]]()
    for line in log.lines_of(step):
        which_set = (line["task"], line["set"])
        if line["episode"] == line["sequence"] == 0 and num_rows[which_set] < _MAX_ROWS:
            num_rows[which_set] += 1
            episodes[*which_set, line["row"]] = line
    return episodes


def _section_html(shown: dict[int, dict[_RowKey, _Line]]) -> str:
    """Return the rows of the last of these evaluations, with a column for each evaluation."""
    *_, latest = shown.values()
    has_answers = any(line["answers"] for line in latest.values())
    header = "<tr><th>Prompt" + ("<th>Answer" if has_answers else "")
    header += "".join(f"<th>After step {step:d}" if step else "<th>At the start" for step in shown)
    tables: dict[str, str] = {}
    for key, line in latest.items():
        heading = escape_text(f"row {line['row']}: {excerpt(line)}")
        cells = [f"<details><summary>{heading}</summary>{prompt_html(line)}</details>"]
        if has_answers:
            cells.append(_answers_html(line["answers"]))
        cells += [_episode_html(episodes.get(key), line) for episodes in shown.values()]
        name = ", ".join(filter(None, key[:2])) or "eval_data"
        tables[name] = tables.get(name, header) + "<tr><td>" + "<td>".join(cells)
    parts = [
        "<h2>Held-out episodes</h2>"
        f"<small>Up to {_MAX_ROWS} rows a set, one sample each; see eval_episodes.jsonl</small>"
    ]
    for number, (name, rows) in enumerate(tables.items()):
        parts.append(
            f"<details{'' if number else ' open'}><summary>{escape_text(name)}</summary>"
            f'<table class="held-out">{rows}</table></details>'
        )
    return "".join(parts)


def _answers_html(answers: dict[str, str]) -> str:
    """Return the texts of the columns. One alone gets no label."""
    only_label = "assistant" if len(answers) == 1 else None
    texts = [
        {"role": only_label or name, "content": cut_middle(text, _MAX_ANSWER_CHARACTERS)}
        for name, text in answers.items()
    ]
    return messages_html(texts)


def _episode_html(line: _Line | None, latest: _Line) -> str:
    """Return an episode's rewards and turns, unless its row has since become another."""
    length = latest["prompt_messages"]
    if line is None or line["messages"][:length] != latest["messages"][:length]:
        return "<small>not evaluated</small>"
    notes = [f"reward {reward_html(line)}"] if line["rewards"] else []
    if line["finish"] != "stop":
        notes.append(f"finish: {escape_text(line['finish'])}")
    return f'{turns_html(line)}<div class="note">{"<br>".join(notes)}</div>'
