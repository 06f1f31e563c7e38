"""Read from a run folder how each of its steps was trained. This changes nothing in the folder."""

import json
from contextlib import suppress
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from rlmesh.errors import ConfigError
from rlmesh.store.checkpoints import check_format
from rlmesh.store.resuming import Record
from rlmesh.types import Metrics


class Stretch(NamedTuple):
    """Consecutive steps that were trained with the same settings."""

    steps: range
    config: Record  # as in config.json, but with any rate that `Experiment.change` had set
    packages: Record
    task_changes: list[Record]  # the calls of `change` that had given a task rows or rewards


class History:
    """A run's config.json, which has the latest settings and what each resumption changed."""

    def __init__(self, run: Path) -> None:
        file = run / "config.json"
        try:
            self.record: Record = json.loads(file.read_bytes())
            check_format(run, self.record["format_version"])
            self.record["identity"] = dict(self.record["identity"])
            self.stretches(range(1, 2))  # which reads every resumption that can matter
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise ConfigError(f"{run} is no run's folder, or {file} is damaged") from None

    def stretches(self, steps: range) -> list[Stretch]:
        """Divide the steps wherever their settings changed."""
        found = []
        for settings, equal in groupby(steps, self._settings_of):
            own = list(equal)
            found.append(Stretch(range(own[0], own[-1] + 1), *settings))
        return found

    def steps_before_task_changes(self) -> list[int]:
        """Return, in order, each step after which a task got other rows, prompts or functions."""
        resumes = self.record["resumes"]
        dropped = [change for resume in resumes for change in resume.get("dropped_changes", ())]
        changes = [c for c in (*self.record.get("changes", ()), *dropped) if "task" in c]
        events = [*changes, *(resume for resume in resumes if resume.get("task_changes"))]
        return sorted({event["step"] for event in events})

    def _settings_of(self, step: int) -> tuple[Record, Record, list[Record]]:
        """Undo the resumptions that came after the start which last trained `step`."""
        settings = deepcopy(self.record["config"] | {"packages": self.record["packages"]})
        changes = list(self.record.get("changes", ()))
        for resume in reversed(self.record["resumes"]):
            if resume["step"] < step:
                break
            changes += resume.get("dropped_changes", ())
            for name, (old, _) in resume["changed"].items():
                _put(settings, name, old)
        made = sorted((c for c in changes if c["step"] < step), key=lambda change: change["step"])
        rates = [settings["trainer"]["lr"], *(change["lr"] for change in made if "lr" in change)]
        settings["trainer"]["lr"] = rates[-1]
        packages = settings.pop("packages")
        return settings, packages, [change for change in made if "task" in change]


def read_metrics(run: Path) -> list[Metrics]:
    """Return the lines of metrics.jsonl, without one that is being written."""
    metrics = []
    for text in (run / "metrics.jsonl").read_bytes().splitlines():
        with suppress(ValueError):
            metrics.append(json.loads(text))
    return metrics


def _put(record: Record, dotted_name: str, value: object) -> None:
    """Set a value by the name that `differences` gave it, in which a key may have dots too."""
    if dotted_name in record:
        record[dotted_name] = deepcopy(value)
        return
    for key, inner in record.items():
        if isinstance(inner, dict) and dotted_name.startswith(f"{key}."):
            _put(inner, dotted_name.removeprefix(f"{key}."), value)
            return
