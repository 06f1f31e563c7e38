"""Run the quickstart for several seeds, and print its time, peak memory, accuracy and gap.

    python scripts/measure_quickstart.py [--seeds 0 1 2] [flags for rlmesh.train]

Memory is the proportional set size summed over all of the run's processes, read twice a second.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def memory_bytes(driver: psutil.Process) -> int:
    """Return the memory of a process and its descendants, or 0 if it cannot be read just now."""
    with contextlib.suppress(psutil.Error):  # a process ended in between
        return sum(p.memory_full_info().pss for p in [driver, *driver.children(recursive=True)])
    return 0


def measure(seed: int, flags: list[str]) -> str:
    """Run the quickstart once, and return its line of results."""
    with tempfile.TemporaryDirectory() as out:
        command = ["-m", "rlmesh.train", "--config", "quickstart"]
        command += ["--seed", str(seed), "--out", out]
        started = time.perf_counter()
        peak_bytes = 0
        driver = psutil.Popen([sys.executable, *command, *flags], stdout=subprocess.DEVNULL)
        while driver.poll() is None:
            peak_bytes = max(peak_bytes, memory_bytes(driver))
            time.sleep(0.5)
        seconds = time.perf_counter() - started
        if driver.returncode:
            sys.exit(f"seed {seed} ended with status {driver.returncode}")
        kernels = json.loads(Path(out, "config.json").read_text())["config"]["kernels"]
        before, *steps = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    gaps = [gap for line in steps for key, gap in line.items() if "gap" in key and gap is not None]
    return (
        f"seed {seed}, {kernels}: {seconds:.0f} s, {peak_bytes / 1e9:.1f} GB, "
        f"eval_reward {before['eval_reward']:.3f} -> {steps[-1]['eval_reward']:.3f}, "
        f"largest logprob_gap {max(gaps)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options, train_flags = parser.parse_known_args()
    for seed in options.seeds:
        print(measure(seed, train_flags), flush=True)


if __name__ == "__main__":
    main()
