"""For tests that run on every rank of a torchrun, or on one rank under plain pytest."""

import asyncio
import os
import subprocess
import sys
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from rlmesh.models.parallel_sizes import possible_ep, possible_tp
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.weights.transfer import Fetcher, Publisher, TransferConfig
from tests import tiny

SIZE, RANK = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
WORLD = RankGroup(SIZE, RANK)
GPUS = torch.cuda.device_count()
DEVICE = torch.device("cuda", RANK % GPUS) if GPUS else tiny.CPU


def torchrun(num_ranks, *pytest_arguments, **environment):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    tests = ["-m", "pytest", "-qxs", "-p", "no:cacheprovider", *pytest_arguments]
    process = subprocess.Popen(
        [sys.executable, *launcher, f"--nproc-per-node={num_ranks}", *tests],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    with process:
        try:
            output = process.communicate()[0]
        finally:
            process.terminate()  # at a time limit it then ends its ranks, as it cannot if killed
    assert process.returncode == 0, output
    assert output.count(" passed") == num_ranks, output
    return output


def join():
    if GPUS:
        torch.cuda.set_device(DEVICE)
    if SIZE > 1:
        dist.init_process_group("gloo", timeout=timedelta(minutes=10))


def leave():
    if SIZE > 1:
        dist.destroy_process_group()


@cache
def connect(sharding, spec):
    return Ranks.connect(sharding, spec, lambda _: "nccl" if GPUS >= SIZE else "gloo")


def shardings(spec):
    """Every way to spread the model over all the ranks, the most tensor-parallel last."""
    tps = [tp for tp in possible_tp(spec) if SIZE % tp == 0]
    return [Sharding(SIZE // tp, tp, ep) for tp in tps for ep in possible_ep(spec, SIZE)]


def generate(generator, requests, hints=()):
    """`generator` is a Generator on its first rank, and a ModelRunner on the others."""
    if hasattr(generator, "run_as_worker"):
        while generator.run_as_worker():
            pass
        return generator.decoder.ranks.world.broadcast_object(None)
    samples = tiny.generate_with_hints(generator, requests, hints)
    return generator.decoder.ranks.world.broadcast_object(samples)


def generator_on(model, **limits):
    build = tiny.generator if model.ranks.world.rank == 0 else tiny.runner
    return build(model, **limits)


def send_weights(trainer_model, generator, version):
    """Through host memory, as a process cannot open its own CUDA handles."""
    route = TransferConfig(None, Sharding())
    part = asyncio.run(Publisher(trainer_model, route, False, 1).publish(version))
    parts = trainer_model.ranks.world.all_gather_object(part)
    assert asyncio.run(Fetcher(generator.decoder, route).fetch(parts))
    generator.version = version
