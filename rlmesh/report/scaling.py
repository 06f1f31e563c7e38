"""The report's section on the pools' sizes, from scaling.jsonl."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlmesh.report.charts import staircase
from rlmesh.report.page import as_text

_LISTED = 50
_KINDS = {"step": int, "time": float, "pool": str, "from": int, "to": int, "reason": str}


def scaling_section(run: Path) -> str:
    if not (events := _events(run / "scaling.jsonl")):
        return ""
    parts = ["<h2>Replicas</h2>"]
    for pool in dict.fromkeys(event["pool"] for event in events):
        own = [event for event in events if event["pool"] == pool]
        changes = [(e["time"] - events[0]["time"], e["from"], e["to"]) for e in own]
        parts.append(staircase(pool, changes, events[-1]["time"] - events[0]["time"]))
    parts.append("<table><tr><th>Time<th>After step<th>Pool<th>Replicas<th>Why")
    for event in events[-_LISTED:]:
        clock = time.strftime("%H:%M:%S", time.localtime(event["time"]))
        cells = clock, event["step"], event["pool"], f"{event['from']} to {event['to']}"
        parts.append("<tr>" + "".join(f"<td>{as_text(str(c))}" for c in (*cells, event["reason"])))
    return "".join(parts) + "</table>"


def last_sizes(run: Path) -> dict[str, int]:
    return {event["pool"]: event["to"] for event in _events(run / "scaling.jsonl")}


def _events(file: Path) -> list[dict[str, Any]]:
    """Without any line that a kill has cut."""
    events = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            event = json.loads(line)
            events.append({key: kind(event[key]) for key, kind in _KINDS.items()})
    return events
