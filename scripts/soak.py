"""Train a small model under random kills, and compare the result with an unbroken run's.

    python scripts/soak.py [--steps 200] [--kills 20] [--seed 0] [--hosts 1] [train's flags]

A fault's time to recover runs until the run has trained a new step on a batch that it began to
sample after the fault. The seed fixes each fault's kind, step and delay.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from driver import Driver, ranks, result, start_hosts
from random_models import SMALL_QWEN3, save_model
from small_run import shrunk

import rlmesh

_STALENESS = 2
_MIN_STEPS_APART = _STALENESS + 4  # between two faults
# Each fault's role, and the signal that one of its processes is sent.
_FAULTS = {
    "generator killed": ("generator", signal.SIGKILL),
    "generator stopped": ("generator", signal.SIGSTOP),
    "reference killed": ("reference", signal.SIGKILL),
    "trainer killed": ("trainer", signal.SIGKILL),
    "trainer stopped": ("trainer", signal.SIGSTOP),
    "driver killed": ("driver", signal.SIGKILL),
    "store killed": ("store", signal.SIGKILL),  # on one host it is in the trainer's process
}


def soak() -> rlmesh.Config:
    """Return the config that both runs train, on the model in $SOAK_MODEL."""
    folder = Path(os.environ["SOAK_MODEL"])
    config = shrunk(rlmesh.Config(model=folder, task=None, checkpoint_every=7), folder)
    config.task.eval_data = config.task.data
    config.eval.every = 25
    config.trainer.lr = 1e-4
    config.rollout.staleness = _STALENESS
    config.rollout.rescore = 1
    return config


def finish(run: Driver) -> None:
    if run.finish():
        sys.exit(run.output[-3000:])


def main() -> int:
    """Print each fault's time to recover, and return 1 if the two runs' results differ."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    for name, default in {"steps": 200, "kills": 20, "seed": 0, "hosts": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--side-by-side", action="store_true", help="train both runs at once")
    options, flags = parser.parse_known_args()
    if options.side_by_side and options.hosts > 1:
        parser.error("--side-by-side needs --hosts 1")
    slack = options.steps - _MIN_STEPS_APART * (options.kills + 1)
    if slack < 1 or options.kills < 1:
        parser.error(
            f"--kills must be at least 1, and --steps above {_MIN_STEPS_APART} * (kills + 1)"
        )
    rng = random.Random(options.seed)
    seconds = defaultdict[str, list[float]](list)
    kinds = [kind for kind in _FAULTS if options.hosts > 1 or kind != "store killed"]
    faults = rng.sample((kinds * options.kills)[: options.kills], options.kills)
    offsets = sorted(rng.randrange(slack) for _ in faults)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["SOAK_MODEL"] = str(save_model(scratch / "model", SMALL_QWEN3))
        if options.hosts > 1:
            addresses = start_hosts(stack, options.hosts, subprocess.DEVNULL)
            flags += ["--cluster.launcher", "workers", "--cluster.workers", *addresses]

        def start(name: str) -> Driver:
            run = Driver(f"{__file__}:soak", scratch / name, "--steps", options.steps, *flags)
            return stack.enter_context(run)

        unbroken_run = start("unbroken")
        if not options.side_by_side:
            finish(unbroken_run)
        run = start("broken")
        for number, (kind, offset) in enumerate(zip(faults, offsets, strict=True)):
            run.reach(1 + number * _MIN_STEPS_APART + offset)
            time.sleep(rng.uniform(0, 0.1))
            role, signal_number = _FAULTS[kind]
            choice = rng.random()
            step = run.step
            fault_time = time.monotonic()
            if role == "driver":
                run.kill()
                run = start("broken")
            else:
                targets = ranks(run.out, role)
                targets[int(choice * len(targets))].send_signal(signal_number)
            run.reach(step + _STALENESS + 2)
            seconds[kind].append(time.monotonic() - fault_time)
            print(f"after step {step}: {kind}, recovered in {seconds[kind][-1]:.1f} s", flush=True)
        finish(run)
        finish(unbroken_run)
        broken = result(scratch / "broken")
        unbroken = result(scratch / "unbroken")

    print("\n| Fault | Times | Seconds to recover: median | Longest |\n|---|---|---|---|")
    for kind in filter(seconds.get, kinds):
        times = seconds[kind]
        print(f"| {kind} | {len(times)} | {median(times):.1f} | {max(times):.1f} |")
    differing = [part for part in broken if broken[part] != unbroken[part]]
    print(
        f"\nDIFFERENT: {', '.join(differing)}" if differing else f"\nThe same {', '.join(broken)}."
    )
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
