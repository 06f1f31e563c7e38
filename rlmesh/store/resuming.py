"""Whether a run may go on in a folder, and what it takes over from `Experiment.change`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlmesh.config.record import differences

Record = dict[str, Any]

_FIXED = ("model", "tasks", "precision", "seed", "trainer")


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


def compare(theirs: Record, identity: Identity, changes: Sequence[Record]) -> Comparison:
    """Compare a folder's identity with a run's. `changes` are the folder's calls of `change`."""
    is_legacy = "inputs" not in theirs
    ours = identity.legacy() if is_legacy else identity.record
    found = Comparison()
    for name, (old, new) in differences({key: theirs[key] for key in _FIXED}, ours).items():
        found.conflicts.append(_differs(name, old, new))
    if found.conflicts:
        return found

    if is_legacy:
        for name, (old, new) in differences(theirs["task"], ours["task"], "task").items():
            found.task_changes.append(_differs(name, old, new))
        found.notes.append(
            "The folder has no record of a prompt function's output, the held-out rows, picture "
            "files, the tools' schemas or the chat format. They are compared from now on."
        )
        return found

    for number, (old, new) in enumerate(zip(theirs["inputs"], ours["inputs"], strict=True)):
        task = _field(ours, number)
        known = [old["reward"], *(c["reward"] for c in _of_reward(changes, number))]
        if new["reward"] not in known:
            found.task_changes.append(_differs(f"{task}.reward", old["reward"], new["reward"]))
        found.task_changes += _task_changes(task, old, new)
        found.notes += _notes(task, old["data"], new["data"])
    return found


def is_same_identity(first: Record, second: Record) -> bool:
    """Return whether they are one run's. Legacy identities differ in which fields they have."""
    if "inputs" in first or "inputs" in second:
        return first == second
    return not differences(first, second)


def describe_positions(theirs: Record, ours: Record, position: Sequence[int]) -> Iterator[str]:
    """Say where each task whose number of rows has changed goes on."""
    for number, num_drawn in enumerate(position):
        num_rows = _num_rows(ours, number)
        if num_rows != _num_rows(theirs, number):
            epoch, index = divmod(num_drawn, num_rows)
            yield (
                f"{_field(ours, number)}.data keeps its count of {num_drawn} rows drawn, and so "
                f"goes on after {index} of its {num_rows} rows in epoch {epoch + 1}. That epoch is "
                "shuffled anew, and may repeat or miss rows; each later one uses every row once."
            )


@dataclass
class Inheritance:
    """What a resumed run makes of the earlier calls of `Experiment.change`."""

    kept: list[Record]
    lr: float | None = None  # that replaces the config's
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def inherit(
    changes: Sequence[Record], step: int, lr: float, ours: Record, allow_changed_task: bool
) -> Inheritance:
    """Decide which changes hold for a run that goes on after `step`, and whose config has `lr`."""
    found = Inheritance([change for change in changes if change["step"] <= step])
    if later := [change["step"] for change in changes if change["step"] > step]:
        found.warnings.append(
            f"the run goes back to step {step}, so Experiment.change after step {later[0]} is "
            "undone; call it again"
        )

    if of_lr := [change for change in found.kept if "lr" in change]:
        last = of_lr[-1]
        source = f"lr={last['lr']}, which Experiment.change set after step {last['step']}"
        if last["config_lr"] == lr:
            found.lr = last["lr"]
            found.notes.append(f"Going on with {source}, and not the config's trainer.lr={lr}.")
        else:
            found.kept = [change for change in found.kept if change not in of_lr]
            found.notes.append(f"Going on with the config's new trainer.lr={lr}, and not {source}.")

    for number, inputs in enumerate(ours["inputs"]):
        if not (of_reward := _of_reward(found.kept, number)):
            continue
        last = of_reward[-1]
        is_in_config = last["reward"] == inputs["reward"]
        sentence = (
            f"Experiment.change set {_field(ours, number)}.reward to {last['reward']} after step "
            f"{last['step']}. A run folder holds no code, so the run goes on with the config's "
            f"{inputs['reward']}, at the config's weights."
        )
        if is_in_config or allow_changed_task:
            found.kept = [change for change in found.kept if change not in of_reward]
            found.notes.append(sentence)
        else:
            found.warnings.append(f"{sentence} Put the new reward there, or call change again")
    return found


def _task_changes(task: str, old: Record, new: Record) -> Iterator[str]:
    for name in ("episode", "tools"):
        if old[name] != new[name]:
            yield _differs(f"{task}.{name}", old[name], new[name])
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


def _row_changes(task: str, data: str, old: Record, new: Record) -> Iterator[str]:
    if old["rows"] != new["rows"]:
        yield f"its {data} had {old['rows']} rows, and now has {new['rows']}"
        return
    if old["prompts"] != new["prompts"]:
        yield f"the prompts that {task}.prompt takes from {data} have changed"
    elif new["prompts"] is not None and old["pictures"] != new["pictures"]:
        yield f"the pictures of {data} have changed"
    before = old["columns"]
    now = new["columns"]
    is_whole = old["all_columns"] and new["all_columns"]
    names = before.keys() | now.keys() if is_whole else before.keys() & now.keys()
    if changed := [repr(name) for name in sorted(names) if before.get(name) != now.get(name)]:
        reader = "a function gets with the whole row" if is_whole else "a function reads"
        yield f"columns of {data} that {reader} have changed: {', '.join(changed[:8])}"


def _notes(task: str, old: Record, new: Record) -> Iterator[str]:
    if new["prompts"] is None:
        yield (
            f"{task}.prompt gives one row different prompts, so the rows are compared, and its "
            "output is not."
        )
    is_whole = old["all_columns"] and new["all_columns"]
    if not is_whole and (added := sorted(new["columns"].keys() - old["columns"].keys())):
        yield f"The functions of {task} now read {added[:8]}, of which the folder has no record."


def _differs(name: str, old: Any, new: Any) -> str:
    return f"its {name} is {old!r:.80}, and this one's is {new!r:.80}"


def _field(identity: Record, number: int) -> str:
    names = identity["tasks"]
    return f"task.{names[number]}" if len(names) > 1 else "task"


def _of_reward(changes: Sequence[Record], task: int) -> list[Record]:
    return [change for change in changes if "reward" in change and change["task"] == task]


def _num_rows(identity: Record, task: int) -> int:
    if "inputs" in identity:
        return identity["inputs"][task]["data"]["rows"]
    names = identity["tasks"]
    legacy = identity["task"][names[task]] if len(names) > 1 else identity["task"]
    return int(legacy["data"].split()[0])  # as in "3 rows, 68cf19f49ba1a2cb"
