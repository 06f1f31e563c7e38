"""Train a small model under random faults, and compare the result with an unbroken run's.

    python scripts/soak.py [--steps 200] [--kills 20] [--seed 0] [--hosts 1] [train's flags]

With --namespaces, which needs root, the hosts are network namespaces. The faults then include lost
hosts, cut links and full disks, and the run takes as many more steps as those need.

A fault's time to recover runs until the run has trained a new step on a batch that it began to
sample after the fault. The seed fixes each fault's kind, step and delay.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

from driver import Driver, lines, ranks, result, start_hosts
from namespaces import ISOLATED, Host, network
from random_models import SMALL_QWEN3, save_model
from small_run import shrunk

import rlmesh

_STALENESS = 2
_MIN_STEPS_APART = _STALENESS + 4  # between two faults
_ENDLESS = 1_000_000  # steps
_LONGEST_CUT_S = 25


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


def start(out: Path, *flags: object, prefix: Sequence[str] = ()) -> Driver:
    return Driver(f"{__file__}:soak", out, *flags, prefix=prefix)


def finish(run: Driver, status: int = 0) -> None:
    if run.finish() != status or "Traceback" in run.output:
        sys.exit(run.output[-3000:])


class Victim:
    """A run, and the faults that it can be given."""

    def __init__(self, out: Path, flags: list[object], hosts: list[Host], seed: int) -> None:
        """`hosts` are the driver's namespace and then the workers', or none."""
        self._out = out
        self._flags = flags
        self._prefix = hosts[0].command() if hosts else []
        self._hosts = hosts[1:]
        self._rng = random.Random(seed)
        self._absent: list[Host] = []
        self._seen = 0  # the length of the run's output when the last fault began
        for host in self._hosts:
            _start_worker(host)
        self.run = start(out, *flags, prefix=self._prefix)

    def faults(self, num_hosts: int) -> dict[str, Callable[[], None]]:
        faults: dict[str, Callable[[], None]] = {
            "generator killed": partial(self._signal, "generator", signal.SIGKILL),
            "generator stopped": partial(self._signal, "generator", signal.SIGSTOP),
            "reference killed": partial(self._signal, "reference", signal.SIGKILL),
            "trainer killed": partial(self._signal, "trainer", signal.SIGKILL),
            "trainer stopped": partial(self._signal, "trainer", signal.SIGSTOP),
            "driver killed": self.restart,
            "trainer resized": self._resize,
        }
        if num_hosts > 1:  # on one it is in the trainer's process
            faults["store killed"] = partial(self._signal, "store", signal.SIGKILL)
        if self._hosts:
            faults |= {"host lost": self._lose, "link cut": self._cut, "disk full": self._fill}
        return faults

    def restart(self, *flags: object) -> None:
        """Kill the driver, and resume on a random layout."""
        self.run.kill()
        dp, tp = self._rng.choice([(1, 1), (2, 1), (1, 2)])
        layout = ["--trainer.dp", dp, "--trainer.tp", tp]
        self.run = start(self._out, *self._flags, *layout, *flags, prefix=self._prefix)
        self._seen = 0

    def regain_hosts(self) -> None:
        """Bring back any host that is lost, and wait until the run has all of them again."""
        while self._absent:
            _start_worker(self._absent.pop())
        if "does not answer" in self.run.output[self._seen :]:
            everywhere = f"On {len(self._hosts)} x "
            self.run.until(lambda: everywhere in self.run.output.rpartition("does not answer")[2])
            self.run.reach(self.run.step + 1)
        self._seen = len(self.run.output)

    def _signal(self, role: str, signal_number: int) -> None:
        started = self.run.process.create_time()  # an earlier driver's ranks may not have ended
        targets = [rank for rank in ranks(self._out, role) if rank.create_time() > started]
        targets[int(self._rng.random() * len(targets))].send_signal(signal_number)

    def _resize(self) -> None:
        command = [*self._prefix, sys.executable, "-m", "rlmesh.scale", str(self._out)]
        dp = subprocess.check_output(command, text=True).count("  trainer.")
        other = self._rng.choice([size for size in (1, 2, 3) if size != dp])
        subprocess.check_output([*command, "trainer", str(other)])

    def _lose(self) -> None:
        self._absent.append(self._rng.choice(self._hosts))
        self._absent[-1].kill()

    def _cut(self) -> None:
        host = self._rng.choice(self._hosts)
        host.set_link(is_up=False)
        time.sleep(self._rng.uniform(1, _LONGEST_CUT_S))
        host.set_link(is_up=True)

    def _fill(self) -> None:
        """Leave a few pages free, so that any write may be the first to fail. The run then ends."""
        ballast = self._out.with_name("ballast")
        with ballast.open("wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        os.truncate(ballast, ballast.stat().st_size - 4096 * self._rng.randrange(100))
        finish(self.run, status=1)
        if "No space left" not in self.run.output:
            sys.exit(self.run.output[-3000:])
        ballast.unlink()
        self.restart()


def _address(host: Host) -> str:
    return f"tcp://{host.name}:26600"


def _start_worker(host: Host) -> None:
    """It ends with the network."""
    command = host.command(*ISOLATED, sys.executable, "-m", "rlmesh.worker", _address(host))
    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _mount_small_disk(stack: ExitStack, folder: Path) -> None:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512m", "none", folder], check=True)
    stack.callback(lambda: subprocess.run(["umount", "--lazy", folder]))


@contextmanager
def _kept_on_failure(out: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        kept = Path(tempfile.mkdtemp(), out.name)
        with suppress(OSError):  # which a socket causes, once all else is copied
            shutil.copytree(out, kept)
        print(f"The run's folder is kept in {kept}", file=sys.stderr)
        raise


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    for name, default in {"steps": 200, "kills": 20, "seed": 0, "hosts": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--side-by-side", action="store_true", help="train both runs at once")
    parser.add_argument("--namespaces", action="store_true", help="make the hosts namespaces")
    options, flags = parser.parse_known_args()
    if options.side_by_side and options.hosts > 1:
        parser.error("--side-by-side needs --hosts 1")
    if options.namespaces and (options.hosts not in (2, 3) or os.geteuid()):
        parser.error("--namespaces needs root, and --hosts 2 or 3")
    if options.steps <= _MIN_STEPS_APART * (options.kills + 1) or options.kills < 1:
        parser.error(
            f"--kills must be at least 1, and --steps above {_MIN_STEPS_APART} * (kills + 1)"
        )
    return options, flags


def _give_faults(victim: Victim, options: argparse.Namespace) -> dict[str, list[float]]:
    """Return the seconds that the run took to recover from each fault, by their kinds."""
    rng = random.Random(options.seed)
    faults = victim.faults(options.hosts)
    kinds = rng.sample((list(faults) * options.kills)[: options.kills], options.kills)
    slack = options.steps - _MIN_STEPS_APART * (options.kills + 1)
    offsets = sorted(rng.randrange(slack) for _ in kinds)
    seconds = defaultdict[str, list[float]](list)
    for number, (kind, offset) in enumerate(zip(kinds, offsets, strict=True)):
        victim.run.reach(1 + number * _MIN_STEPS_APART + offset)
        time.sleep(rng.uniform(0, 0.1))
        step = victim.run.step
        fault_time = time.monotonic()
        faults[kind]()
        victim.run.reach(max(step, victim.run.step) + _STALENESS + 2)
        seconds[kind].append(time.monotonic() - fault_time)
        print(f"after step {step}: {kind}, recovered in {seconds[kind][-1]:.1f} s", flush=True)
        victim.regain_hosts()
    return {kind: seconds[kind] for kind in faults if kind in seconds}


def _print_times(seconds: dict[str, list[float]]) -> None:
    print("\n| Fault | Times | Seconds to recover: median | Longest |\n|---|---|---|---|")
    for kind, times in seconds.items():
        print(f"| {kind} | {len(times)} | {median(times):.1f} | {max(times):.1f} |", flush=True)


def main() -> int:
    """Print each fault's time to recover, and return 1 if the two runs' results differ."""
    options, flags = _parse_arguments()
    steps = options.steps
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["SOAK_MODEL"] = str(save_model(scratch / "model", SMALL_QWEN3))
        out = scratch / "disk/broken"
        out.parent.mkdir()
        hosts = []
        own_flags = [*flags, "--steps", _ENDLESS if options.namespaces else steps]
        if options.namespaces:
            _mount_small_disk(stack, out.parent)
            names = ["login", *(f"node{number}" for number in range(options.hosts))]
            hosts = stack.enter_context(network(scratch, *names))
        if options.hosts > 1:
            addresses = tuple(map(_address, hosts[1:]))
            addresses = addresses or start_hosts(stack, options.hosts, subprocess.DEVNULL)
            own_flags += ["--cluster.launcher", "workers", "--cluster.workers", *addresses]

        def start_unbroken() -> Driver:
            return stack.enter_context(start(scratch / "unbroken", *flags, "--steps", steps))

        unbroken_run = start_unbroken() if options.side_by_side else None
        stack.enter_context(_kept_on_failure(out))
        victim = Victim(out, own_flags, hosts, options.seed)
        stack.callback(lambda: victim.run.kill())
        _print_times(_give_faults(victim, options))
        if options.namespaces:
            victim.run.process.terminate()
            finish(victim.run, status=130)
            steps = max(steps, lines(out / "metrics.jsonl")[-1]["step"] + 1)
            victim.restart("--steps", steps)
        finish(victim.run)
        finish(unbroken_run or start_unbroken())
        broken = result(out)
        unbroken = result(scratch / "unbroken")

    if differing := [part for part in broken if broken[part] != unbroken[part]]:
        print(f"\nDIFFERENT: {', '.join(differing)}")
    else:
        print(f"\nThe same {', '.join(broken)}, after {steps} steps.")
    return int(bool(differing))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts are removed
    sys.exit(main())
