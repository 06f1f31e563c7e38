"""The devices that a run can be placed on."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError, suggest

GIB = 1 << 30
# The memory that each card offers a program, in GiB.
CARDS = {"A10G": 22, "L40S": 44, "A100-40": 39, "A100-80": 79, "H100": 79, "H200": 139}
# Dense bf16 TFLOP/s from the data sheets, by the first of these that is in a card's name.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAKS |= {"A100": 312, "L40S": 362, "A10G": 70}


@dataclass(frozen=True)
class Hardware:
    """Alike hosts. Where they have no GPU, a host is one device."""

    device: str
    name: str
    hosts: int
    free_bytes: tuple[int, ...]  # of each device of a host

    @property
    def num_devices(self) -> int:
        return self.hosts * len(self.free_bytes)

    @property
    def peak_flops(self) -> float | None:
        """Of one device in a second, where it is known."""
        return next((peak * 1e12 for card, peak in _PEAKS.items() if card in self.name), None)


def find_hardware(config: Config, as_named: bool) -> Hardware:
    """This machine as it is, or else, and `as_named`, the hosts and cards that the config names."""
    cluster = config.cluster
    if (cluster.launcher == "workers") != bool(cluster.workers):
        raise ConfigError("cluster.launcher='workers' and cluster.workers go together")
    if cluster.launcher in ("local", "workers") and (cluster.hosts > 1 or cluster.options):
        raise ConfigError(
            "cluster.hosts and cluster.options need the launcher 'slurm' or 'kubernetes'"
        )
    if cluster.gpu is not None and cluster.gpu not in CARDS:
        raise ConfigError(
            f"cluster.gpu={cluster.gpu!r} is not known; {suggest(cluster.gpu, CARDS)}"
        )
    hosts, local = len(cluster.workers) or cluster.hosts, cluster.launcher == "local"
    if config.device != "cpu":
        if cluster.gpu is not None and (as_named or not local):
            return Hardware(
                "cuda", cluster.gpu, hosts, (CARDS[cluster.gpu] * GIB,) * cluster.gpus_per_host
            )
        if local and torch.cuda.is_available():
            if torch.cuda.get_device_capability(0) < (8, 0) and config.kernels in (
                "auto",
                "triton",
            ):
                raise ConfigError("this GPU has no bf16; set kernels='torch-fp32', or device='cpu'")
            free = tuple(map(_free_on_gpu, range(torch.cuda.device_count())))
            return Hardware("cuda", torch.cuda.get_device_name(0), 1, free)
    if config.device == "cuda":
        cause = (
            "torch finds no CUDA device" if local else "cluster.gpu does not name the hosts' card"
        )
        raise ConfigError(f"device='cuda', but {cause}")
    return Hardware("cpu", "CPU", hosts, (_free_on_host(),))


def _free_on_gpu(index: int) -> int:
    # mem_get_info would cost the driver a CUDA context of its own.
    return torch.cuda.get_device_properties(index).total_memory - torch.cuda.device_memory_used(
        index
    )


def _free_on_host() -> int:
    available, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    try:  # a container's limit, which psutil does not see, less what cannot be reclaimed
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(available, int((group / "memory.max").read_text()) - int(used["anon"]))
    except (OSError, ValueError, KeyError):
        return available
