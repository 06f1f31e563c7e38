"""What a run must have in common with the one that it resumes.

Run folders hold these values, so none may ever be computed differently. More may be added.
"""

import hashlib
import json
from collections.abc import Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any

from rlmesh.contracts import Row
from rlmesh.plan import Plan
from rlmesh.rewards.function import name_of
from rlmesh.tasks.prompts import Prompts

_ROWS_AT_ONCE = 1000


def identity(plan: Plan) -> dict[str, Any]:
    """Functions count by name, so that a run can go on after one is corrected."""
    spec = plan.placement.spec
    tasks = {prompts.split.task.name or "": _of_task(prompts) for prompts in plan.train}
    return {
        "model": spec.fingerprint,
        "tasks": list(tasks),
        "task": tasks if len(tasks) > 1 else next(iter(tasks.values())),
        "precision": plan.config.precision,
        "seed": plan.config.seed,
        "trainer": {
            "lora_rank": spec.lora_rank,
            "lora_alpha": spec.lora_scale * spec.lora_rank,
            "vision": plan.config.trainer.vision,
        },
    }


def _of_task(prompts: Prompts) -> dict[str, Any]:
    split, task = prompts.split, prompts.split.task
    return {
        "data": f"{len(split.table.rows)} rows, {_digest(split.table.rows)}",
        "reward": sorted(function.name for function in split.rewards),
        "prompt": task.prompt if isinstance(task.prompt, str) else name_of(task.prompt),
        "images": task.images,
        "pictures": prompts.pictures.hexdigest()[:16] if prompts.images else None,
        "system": task.system,
        "tools": [name_of(tool) for tool in task.tools],
        "episode": task.episode and name_of(task.episode),
    }


def _digest(rows: Iterable[Row]) -> str:
    digest, rest = hashlib.sha256(), iter(rows)
    while part := list(islice(rest, _ROWS_AT_ONCE)):
        digest.update(json.dumps(part, skipkeys=True, default=_plain).encode())
    return digest.hexdigest()[:16]


def _plain(value: Any) -> Any:
    """Any other object counts as its type, since its text may hold its address."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, date | time | timedelta | Decimal):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
