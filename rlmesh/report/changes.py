"""Find the steps after which a run's settings changed, in its config.json."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_NOT_SETTINGS = ("out", "name")


def setting_changes(run_folder: Path) -> dict[int, str]:
    """Return what changed after each such step, by a resumption or by `Experiment.change`."""
    found: dict[int, list[str]] = {}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        for step, text in _changes(json.loads((run_folder / "config.json").read_bytes())):
            found.setdefault(int(step), []).append(text)
    return {step: "; ".join(found[step]) for step in sorted(found)}


def _changes(record: dict[str, Any]) -> Iterator[tuple[int, str]]:
    resumes = record["resumes"]
    for index, resume in enumerate(resumes):
        # If the run has since gone further back, the steps from there on have the new settings.
        step = min(later["step"] for later in resumes[index:])
        for name, (old, new) in resume["changed"].items():
            if name not in _NOT_SETTINGS:
                yield step, f"{name}={new!r:.80} (was {old!r:.80})"
        for text in resume.get("task_changes", ()):
            yield step, text
        for change in resume.get("dropped_changes", ()):
            if change["step"] <= step:  # or it was undone
                yield from _describe(change)
    for change in record.get("changes", ()):
        yield from _describe(change)


def _describe(change: dict[str, Any]) -> Iterator[tuple[int, str]]:
    for name in ("lr", "reward"):
        if name in change:
            yield change["step"], f"{name}={change[name]!r:.80}"
    if "data" in change:
        yield change["step"], f"other data, of {change['data']['rows']} rows"
