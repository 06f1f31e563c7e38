"""Compute a run's identity: what it must have in common with the run that it resumes.

Run folders hold these values, so none may ever be computed differently. More may be added.
"""

import hashlib
import json
from collections.abc import Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Any

from rlmesh.chat.format import ChatFormat
from rlmesh.errors import name_of
from rlmesh.models.spec import ModelSpec
from rlmesh.rollout.digests import column_digests, digest
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.run.plan import Plan
from rlmesh.store.resuming import Identity, Record
from rlmesh.types import Message, Row

_ROWS_PER_CHUNK = 1000
_QUESTION = {"role": "user", "content": "Question"}
# Conversations whose token ids show whether the chat format has changed.
_PROBES = (
    [_QUESTION],
    [{"role": "system", "content": "Rules"}, _QUESTION],
    [_QUESTION, {"role": "assistant", "content": "Answer"}, _QUESTION],
)
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "tool",
        "description": "Description",
        "parameters": {"type": "object", "properties": {"x": {"type": "string"}}},
    },
}


def identity(plan: Plan) -> Identity:
    """Describe a run by what its model and its rewards see.

    Users' functions and classes count by name, so that a run can go on after one is corrected.
    """
    names = [dataset.task_name for dataset in plan.train]
    record = model_identity(plan) | {
        "tasks": names if len(names) > 1 else [""],
        "inputs": [_inputs(train, plan.held_out) for train in plan.train],
    }
    if teacher := _teacher_identity(plan):
        record["reference"] = teacher
    return Identity(record, cache(lambda: _legacy_identity(plan)))


def reward_names(split: Split) -> list[str]:
    return sorted(function.name for function in split.rewards)


def model_identity(plan: Plan) -> Record:
    """Describe the weights that a checkpoint fits."""
    spec = plan.placement.spec
    return {
        "model": _with_lora_targets(_weights(spec), spec),
        "precision": plan.config.precision,
        "seed": plan.config.seed,
        "trainer": {
            "lora_rank": spec.lora_rank,
            "lora_alpha": spec.lora_scale * spec.lora_rank,
            "vision": plan.config.trainer.vision,
        },
    }


def _weights(spec: ModelSpec) -> str | None:
    if spec.is_long_context:
        return f"{spec.full_fingerprint} with the long RoPE table, by rollout.max_context"
    return spec.full_fingerprint


def _with_lora_targets(weights: str | None, spec: ModelSpec) -> str | None:
    """Add any targets but the default. As a key of their own, older folders would ignore them."""
    if spec.lora_targets is None:
        return weights
    ends = sorted({name.rpartition(".")[2] for name, _ in spec.lora_targets})
    return f"{weights} with lora_targets {digest(spec.lora_targets)[:8]}: {' '.join(ends)}"


def _teacher_identity(plan: Plan) -> str | None:
    """Describe `reference.model`, unless it is not set or is the starting model all the same."""
    teacher = plan.placement.teacher
    spec = plan.placement.spec
    if teacher is None or (_weights(teacher), teacher.fp8) == (_weights(spec), spec.fp8):
        return None
    return f"{_weights(teacher)} in {'fp8' if teacher.fp8 else 'bf16'}"


def _inputs(train: PromptDataset, all_held_out: list[PromptDataset]) -> Record:
    """Describe one task: its rows, how they are rendered, and its functions."""
    split = train.split
    tools = [_PROBE_TOOL] if split.tools.schemas else []
    held_out = {
        dataset.split.name: rows_identity(dataset)
        for dataset in all_held_out
        if dataset.task_index == train.task_index
    }
    unnamed = held_out.pop(None, None)
    return ({"eval_sets": held_out} if held_out else {}) | {
        "data": rows_identity(train),
        "eval_data": unnamed,
        "system": split.task.system,
        "chat_format": digest([_rendered(train.chat, probe, tools) for probe in _PROBES]),
        "tools": list(split.tools.entries),
        "environment": split.task.environment and name_of(split.task.environment),
        "schemas": [digest(schema) for schema in split.tools.schemas],
        "reward": reward_names(split),
        "episode": split.task.episode and name_of(split.task.episode),
    }


def rows_identity(dataset: PromptDataset) -> Record:
    """Return digests of a split's prompts and of the columns that its functions read.

    If the prompt function is random, all columns are digested in place of the prompts.
    """
    split = dataset.split
    signatures = split.signatures
    is_random = split.has_random_prompts
    all_columns = is_random or any(signature.sees_whole_row for signature in signatures)
    names = {name for s in signatures for name in (*s.columns, *s.optional_columns)}
    return {
        "rows": dataset.num_rows,
        "prompts": None if is_random else dataset.digest.hexdigest(),
        # Run folders have this key under this name.
        "pictures": None if is_random else dataset.image_digest.hexdigest()[:16],
        "all_columns": all_columns,
        "columns": column_digests(split.table.rows, None if all_columns else names),
    }


def _rendered(chat: ChatFormat, messages: list[Message], tools: list[Record]) -> list[int] | None:
    """Return a conversation's token ids, or None if the chat format cannot write it."""
    try:
        return chat.render([dict(message) for message in messages], tools)
    except Exception:  # a template raises what it likes
        return None


def _legacy_identity(plan: Plan) -> Record:
    """Describe a run by its whole rows and its functions' names, as rlmesh 0.1.0 did."""
    tasks = {dataset.task_name or "": _legacy_task(dataset) for dataset in plan.train}
    return model_identity(plan) | {
        "tasks": list(tasks),
        "task": tasks if len(tasks) > 1 else next(iter(tasks.values())),
    }


def _legacy_task(dataset: PromptDataset) -> Record:
    split = dataset.split
    task = split.task
    return {
        "data": f"{len(split.table.rows)} rows, {_legacy_digest(split.table.rows)}",
        "reward": reward_names(split),
        "prompt": task.prompt if isinstance(task.prompt, str) else name_of(task.prompt),
        "images": task.images,
        "pictures": dataset.legacy_image_digest.hexdigest()[:16] if dataset.image_loader else None,
        "system": task.system,
        "tools": list(split.tools.entries),
        "episode": task.episode and name_of(task.episode),
    }


def _legacy_digest(rows: Iterable[Row]) -> str:
    """Return the legacy identity's digest of whole rows."""
    hashed = hashlib.sha256()
    remaining = iter(rows)
    while chunk := list(islice(remaining, _ROWS_PER_CHUNK)):
        hashed.update(json.dumps(chunk, skipkeys=True, default=_legacy_json_default).encode())
    return hashed.hexdigest()[:16]


def _legacy_json_default(value: Any) -> Any:
    """Return data that JSON can write in place of a value that it cannot.

    An unknown object counts as its type, since its text may hold its address.
    """
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, date | time | timedelta | Decimal):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
