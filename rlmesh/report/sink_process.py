"""Pass lines of metrics from standard input to one tool's own client."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Steps = Iterator[tuple[int, dict[str, float]]]


def _tensorboard(steps: Steps, project: str, run: Path, config: dict[str, Any]) -> None:
    from tensorboard.summary import Writer

    writer = Writer(str(run / "tensorboard"))
    for step, values in steps:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()
    writer.close()


def _wandb(steps: Steps, project: str, run: Path, config: dict[str, Any]) -> None:
    import wandb

    with wandb.init(project=project, name=run.name, dir=run, config=config) as tracked:
        tracked.define_metric("*", step_metric="step")  # its own counter could not go back to one
        for step, values in steps:
            tracked.log({"step": step, **values})


def _clearml(steps: Steps, project: str, run: Path, config: dict[str, Any]) -> None:
    from clearml import Task

    Task.set_random_seed(None)
    task: Any = Task.init(
        project, run.name, reuse_last_task_id=False, auto_connect_arg_parser=False,
        auto_connect_frameworks={"detect_repository": False}, auto_resource_monitoring=False,
    )  # fmt: skip
    task.connect(config)
    for step, values in steps:
        for name, value in values.items():
            task.get_logger().report_scalar(name.partition("/")[0], name, value, step)
    task.close()


def _steps() -> Steps:
    for line in map(json.loads, sys.stdin):
        step = line.pop("step")
        yield (
            step,
            {k: value for k, value in line.items() if value is not None and math.isfinite(value)},
        )


if __name__ == "__main__":
    name, project, run = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    sink = {"tensorboard": _tensorboard, "wandb": _wandb, "clearml": _clearml}[name]
    sink(_steps(), project, run, json.loads((run / "config.json").read_bytes())["config"])
