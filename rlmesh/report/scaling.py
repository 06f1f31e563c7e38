"""Read scaling.jsonl, and write the report's section on the pools' sizes."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlmesh.report.charts import replica_chart
from rlmesh.report.page import escape_text

_MAX_LISTED_EVENTS = 50
_FIELD_TYPES = {"step": int, "time": float, "pool": str, "from": int, "to": int, "reason": str}


def scaling_section(run_folder: Path) -> str:
    """Return a chart of each pool's size and a table of the last changes, or "" without any."""
    events = _read_events(run_folder)
    if not events:
        return ""
    start_s = events[0]["time"]
    parts = ["<h2>Replicas</h2>"]
    for pool in dict.fromkeys(event["pool"] for event in events):
        changes = [
            (event["time"] - start_s, event["from"], event["to"])
            for event in events
            if event["pool"] == pool
        ]
        parts.append(replica_chart(pool, changes, events[-1]["time"] - start_s))
    parts.append("<table><tr><th>Time<th>After step<th>Pool<th>Replicas<th>Why")
    for event in events[-_MAX_LISTED_EVENTS:]:
        clock = time.strftime("%H:%M:%S", time.localtime(event["time"]))
        change = f"{event['from']} to {event['to']}"
        cells = (clock, str(event["step"]), event["pool"], change, event["reason"])
        parts.append("<tr>" + "".join(f"<td>{escape_text(cell)}" for cell in cells))
    return "".join(parts) + "</table>"


def last_sizes(run_folder: Path) -> dict[str, int]:
    """Return the last recorded size of each pool that has been resized."""
    return {event["pool"]: event["to"] for event in _read_events(run_folder)}


def _read_events(run_folder: Path) -> list[dict[str, Any]]:
    """Return the lines of scaling.jsonl, without any that a kill has left unfinished."""
    file = run_folder / "scaling.jsonl"
    if not file.exists():
        return []
    events = []
    for line in file.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):
            event = json.loads(line)
            events.append({key: convert(event[key]) for key, convert in _FIELD_TYPES.items()})
    return events
