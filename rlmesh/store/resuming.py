"""Decide whether a run may resume in a folder, and which earlier changes of settings hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlmesh.config.record import differences
from rlmesh.types import Progress

Record = dict[str, Any]

# The parts of an identity that not even `allow_changed_task` lets change.
_FIXED_KEYS = ("model", "tasks", "precision", "seed", "trainer")


@dataclass(frozen=True)
class Identity:
    """What a run must have in common with the one that it resumes."""

    record: Record  # as config.json and checkpoints hold it
    legacy: Callable[[], Record]  # computes that of folders whose identity has no "inputs"


@dataclass
class Comparison:
    """How a run differs from an earlier one, in sentences."""

    conflicts: list[str] = field(default_factory=list)  # with which it cannot go on
    task_changes: list[str] = field(default_factory=list)  # which `allow_changed_task` allows
    notes: list[str] = field(default_factory=list)  # on what could not be compared


def compare(recorded: Record, identity: Identity, changes: Sequence[Record]) -> Comparison:
    """Compare a folder's identity with a run's. `changes` are the folder's calls of `change`."""
    is_legacy = "inputs" not in recorded
    current = identity.legacy() if is_legacy else identity.record
    result = Comparison()
    fixed = {key: recorded[key] for key in _FIXED_KEYS}
    for name, (old, new) in differences(fixed, current).items():
        result.conflicts.append(_differs(name, old, new))
    old, new = (one.get("reference", "the starting model") for one in (recorded, identity.record))
    if old != new:
        result.conflicts.append(_differs("reference.model", old, new))
    if result.conflicts:
        return result

    if is_legacy:
        for name, (old, new) in differences(recorded["task"], current["task"], "task").items():
            result.task_changes.append(_differs(name, old, new))
        result.notes.append(
            "The folder has no record of a prompt function's output, the held-out rows, image "
            "files, the tools' schemas or the chat format. They are compared from now on."
        )
        return result

    for task_index, (old, new) in enumerate(
        zip(recorded["inputs"], current["inputs"], strict=True)
    ):
        task = _task_field(current, task_index)
        known = [old["reward"], *(c["reward"] for c in _reward_changes(changes, task_index))]
        if new["reward"] not in known:
            result.task_changes.append(_differs(f"{task}.reward", old["reward"], new["reward"]))
        for change in _data_changes(changes, task_index):
            if _are_same_rows(change["data"], new["data"]):
                old = old | {"data": change["data"]}
        result.task_changes += _task_changes(task, old, new)
        result.notes += _comparison_notes(task, old["data"], new["data"])
    return result


def is_same_identity(first: Record, second: Record) -> bool:
    """Return whether they are one run's. Legacy identities differ in which fields they have."""
    if "inputs" in first or "inputs" in second:
        return first == second
    return not differences(first, second)


def describe_positions(
    recorded: Record, current: Record, position: Sequence[int], changes: Sequence[Record]
) -> Iterator[str]:
    """Yield a note for each task whose config has another number of rows, on where it resumes."""
    for task_index, num_drawn in enumerate(position):
        num_rows = _num_rows(current, task_index)
        if num_rows != _num_rows(recorded, task_index) and not _data_changes(changes, task_index):
            task = _task_field(current, task_index)
            epoch, index = divmod(num_drawn, num_rows)
            yield (
                f"{task}.data keeps its count of {num_drawn} rows drawn, and so "
                f"goes on after {index} of its {num_rows} rows in epoch {epoch + 1}. That epoch is "
                "shuffled anew, and may repeat or miss rows; each later one uses every row once."
            )


def with_data_change(
    changes: Sequence[Record], step: int, task: int, rows: Record, position: int
) -> list[Record]:
    """Return the changes with one that gives a task `rows` after `step`, from its `position` on.

    Only the last such change after a step counts, and none that repeats the rows of the change
    before it. So a script that makes its changes again after a resume goes on where it was.
    """
    replaced = [change for change in _data_changes(changes, task) if change["step"] == step]
    kept = [change for change in changes if change not in replaced]
    earlier = _data_changes(kept, task)
    if earlier and _are_same_rows(earlier[-1]["data"], rows):
        return kept
    return [*kept, {"step": step, "task": task, "data": rows, "position": position}]


def start_of_rows(changes: Sequence[Record], task: int) -> int:
    """Return the task's position at which its present rows began."""
    data_changes = _data_changes(changes, task)
    return data_changes[-1]["position"] if data_changes else 0


@dataclass
class Inheritance:
    """What a resumed run keeps of the earlier calls of `Experiment.change`."""

    kept: list[Record]  # the changes that stay in config.json
    lr: float | None = None  # that replaces the config's
    missing_rows: dict[int, str] = field(default_factory=dict)  # why a task cannot be trained yet
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def inherit(
    changes: Sequence[Record],
    progress: Progress,
    lr: float,
    current: Record,
    allow_changed_task: bool,
) -> Inheritance:
    """Decide which changes hold for a run that goes on from `progress`, with the config's `lr`."""
    step = progress.step
    result = Inheritance([change for change in changes if change["step"] <= step])
    if later := [change["step"] for change in changes if change["step"] > step]:
        result.warnings.append(
            f"the run goes back to step {step}, so Experiment.change after step {later[0]} is "
            "undone; call it again"
        )

    if lr_changes := [change for change in result.kept if "lr" in change]:
        last = lr_changes[-1]
        source = f"lr={last['lr']}, which Experiment.change set after step {last['step']}"
        if last["config_lr"] == lr:
            result.lr = last["lr"]
            result.notes.append(f"Going on with {source}, and not the config's trainer.lr={lr}.")
        else:
            result.kept = [change for change in result.kept if change not in lr_changes]
            result.notes.append(
                f"Going on with the config's new trainer.lr={lr}, and not {source}."
            )

    for task_index, inputs in enumerate(current["inputs"]):
        reward_changes = _reward_changes(result.kept, task_index)
        if not reward_changes:
            continue
        last = reward_changes[-1]
        task = _task_field(current, task_index)
        is_in_config = last["reward"] == inputs["reward"]
        sentence = (
            f"Experiment.change set {task}.reward to {last['reward']} after step "
            f"{last['step']}. A run folder holds no code, so the run goes on with the config's "
            f"{inputs['reward']}, at the config's weights."
        )
        if is_in_config or allow_changed_task:
            result.kept = [change for change in result.kept if change not in reward_changes]
            result.notes.append(sentence)
        else:
            result.warnings.append(f"{sentence} Put the new reward there, or call change again")

    for task_index in range(len(current["inputs"])):
        _inherit_rows(result, changes, progress, current, task_index, allow_changed_task)
    return result


def _inherit_rows(
    result: Inheritance,
    changes: Sequence[Record],
    progress: Progress,
    current: Record,
    task_index: int,
    allow_changed_task: bool,
) -> None:
    """Add to `result` what follows for a task from the calls of `change` that gave it rows."""
    data = f"{_task_field(current, task_index)}.data"
    rows = current["inputs"][task_index]["data"]
    kept = _data_changes(result.kept, task_index)
    if not kept:
        undone = _data_changes(changes, task_index)
        if steps := [change["step"] for change in undone if _are_same_rows(change["data"], rows)]:
            result.warnings.append(
                f"the config's {data} has the rows that Experiment.change set after step "
                f"{steps[0]}, and the run now draws them from step {progress.step + 1} on"
            )
        return
    last = kept[-1]
    source = f"the {last['data']['rows']} rows that Experiment.change set after step {last['step']}"
    if _are_same_rows(last["data"], rows):
        result.notes.append(f"Going on with {source}, which the config's {data} has.")
    elif allow_changed_task:
        position = progress.position[task_index]
        result.kept = with_data_change(result.kept, progress.step, task_index, rows, position)
        result.notes.append(f"Going on with the config's {data}, and not {source}.")
    else:
        result.missing_rows[task_index] = (
            f"the run was training on {source}, and the config's {data} has others. A run folder "
            "holds no rows, so put them in the config, or call change(data=) before train. To go "
            "on with the config's rows, pass --allow-changed-task once"
        )
        result.warnings.append(result.missing_rows[task_index])


def _task_changes(task: str, old: Record, new: Record) -> Iterator[str]:
    """Yield a sentence for each difference between two records of a task, its rewards aside."""
    for name in ("episode", "environment", "tools"):
        if old.get(name) != new.get(name):  # older folders record no environment
            yield _differs(f"{task}.{name}", old.get(name), new.get(name))
    if old["tools"] == new["tools"]:
        for tool, before, now in zip(new["tools"], old["schemas"], new["schemas"], strict=True):
            if before != now:
                yield f"the description or arguments of {tool} in {task}.tools have changed"
        if old["chat_format"] != new["chat_format"]:
            yield f"the chat template, or a chat setting, now renders {task}'s prompts differently"

    # Where the prompts are as they were, a prompt function has taken over the system message.
    prompts = new["data"]["prompts"]
    if old["system"] != new["system"] and (prompts is None or prompts != old["data"]["prompts"]):
        yield _differs(f"{task}.system", old["system"], new["system"])
    for name in ("data", "eval_data"):
        if old[name] and new[name]:  # held-out rows may come and go
            yield from _row_changes(task, f"{task}.{name}", old[name], new[name])
    for name, rows in new.get("eval_sets", {}).items():
        if name in old.get("eval_sets", {}):  # and so may each named set
            label = f"{task}.eval_data[{name!r}]"
            yield from _row_changes(task, label, old["eval_sets"][name], rows)


def _row_changes(task: str, data: str, old: Record, new: Record) -> Iterator[str]:
    """Yield a sentence for each difference between two records of the rows named `data`."""
    if old["rows"] != new["rows"]:
        yield f"its {data} had {old['rows']} rows, and now has {new['rows']}"
        return
    if old["prompts"] != new["prompts"]:
        yield f"the prompts that {task}.prompt takes from {data} have changed"
    elif new["prompts"] is not None and old["pictures"] != new["pictures"]:
        yield f"the images of {data} have changed"
    before = old["columns"]
    now = new["columns"]
    sees_whole_rows = old["all_columns"] and new["all_columns"]
    names = before.keys() | now.keys() if sees_whole_rows else before.keys() & now.keys()
    if changed := [repr(name) for name in sorted(names) if before.get(name) != now.get(name)]:
        reader = "a function gets with the whole row" if sees_whole_rows else "a function reads"
        yield f"columns of {data} that {reader} have changed: {', '.join(changed[:8])}"


def _comparison_notes(task: str, old: Record, new: Record) -> Iterator[str]:
    """Yield a note on each part of a task's rows that could not be compared."""
    if new["prompts"] is None:
        yield (
            f"{task}.prompt gives one row different prompts, so the rows are compared, and its "
            "output is not."
        )
    sees_whole_rows = old["all_columns"] and new["all_columns"]
    added = sorted(new["columns"].keys() - old["columns"].keys())
    if added and not sees_whole_rows:
        yield f"The functions of {task} now read {added[:8]}, of which the folder has no record."


def _differs(name: str, old: Any, new: Any) -> str:
    return f"its {name} is {old!r:.80}, and this one's is {new!r:.80}"


def _task_field(identity: Record, task_index: int) -> str:
    """Return how messages name the task with that index."""
    names = identity["tasks"]
    return f"task.{names[task_index]}" if len(names) > 1 else "task"


def _reward_changes(changes: Sequence[Record], task: int) -> list[Record]:
    return [change for change in changes if "reward" in change and change["task"] == task]


def _data_changes(changes: Sequence[Record], task: int) -> list[Record]:
    return [change for change in changes if "data" in change and change["task"] == task]


def _are_same_rows(first: Record, second: Record) -> bool:
    return not any(_row_changes("", "", first, second))


def _num_rows(identity: Record, task: int) -> int:
    """Return a task's number of training rows, from an identity of either kind."""
    if "inputs" in identity:
        return identity["inputs"][task]["data"]["rows"]
    names = identity["tasks"]
    legacy = identity["task"][names[task]] if len(names) > 1 else identity["task"]
    return int(legacy["data"].split()[0])  # as in "3 rows, 68cf19f49ba1a2cb"
