"""Time a full sync of the weights between two hosts, over a link that is shaped to 1 Gb/s.

    python -m tests.clusters.link_speed

The time runs from the trainer's fp32 weights to a generator that has checked and loaded them all.
It exits with 1 if the median of the syncs is below 70% of the link.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rlmesh
from scripts.namespaces import network
from scripts.random_models import SHAPES, save_model
from tests.clusters.workers import address_of, start_worker

LINK_BYTES_PER_S = 1e9 / 8
TARGET = 0.7
SYNCS = 3
SHAPE = SHAPES["Qwen/Qwen3-0.6B"] | {"vocab_size": 32_000, "num_hidden_layers": 16}


def main():
    with tempfile.TemporaryDirectory() as folder, network(folder, "node1", "node2") as hosts:
        model = save_model(Path(folder, "model"), SHAPE)
        for host in hosts:
            host.shape("1gbit")
            start_worker(host)
        driver = [sys.executable, "-m", __spec__.name, model, *map(address_of, hosts)]
        return subprocess.run(hosts[0].command(*driver)).returncode


def drive(model, *addresses):
    config = rlmesh.Config(model=model, device="cpu", out=Path(model).with_name("run"))
    config.rollout.max_tokens, config.rollout.max_context = 8, 64
    config.cluster.launcher, config.cluster.workers = "workers", addresses
    shares = []
    with rlmesh.Session(config) as session:
        meshes = session._meshes

        async def sync():
            version = meshes.versions.newest + 2  # with no version before it, there is no delta
            await meshes.publish(version)
            published = time.perf_counter()
            await meshes.pools["generator"].router.wait_until_loaded(version)
            return published

        for _ in range(SYNCS):
            before, start = meshes.versions.sent_bytes, time.perf_counter()
            packing_s = session._events.run(sync()) - start
            seconds, size = time.perf_counter() - start, meshes.versions.sent_bytes - before
            shares.append(size / seconds / LINK_BYTES_PER_S)
            print(
                f"{size / 1e6:.0f} MB in {seconds:.2f} s, of which {packing_s:.2f} s to pack: "
                f"{shares[-1]:.0%} of the link",
                flush=True,
            )
    return int(statistics.median(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(drive(*sys.argv[1:]) if sys.argv[1:] else main())
