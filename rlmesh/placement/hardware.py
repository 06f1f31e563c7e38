"""The devices that a run can be placed on."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError, suggest
from rlmesh.kernels import devices, nvidia

GIB = 1 << 30
# Each card's device type in torch, and the memory that it offers a program, in GiB.
_NVIDIA = {"A10G": 22, "L40S": 44, "A100-40": 39, "A100-80": 79, "H100": 79, "H200": 139}
CARDS = {name: ("cuda", size) for name, size in _NVIDIA.items()}
CARDS |= {"MI300X": ("cuda", 191), "910B": ("npu", 60)}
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
    is_nvidia: bool = False

    @property
    def num_devices(self) -> int:
        return self.hosts * len(self.free_bytes)

    @property
    def peak_flops(self) -> float | None:
        """Of one device in a second, where it is known."""
        return next((peak * 1e12 for card, peak in _PEAKS.items() if card in self.name), None)


def find_hardware(config: Config, prefer_named_gpu: bool) -> Hardware:
    """Describe this machine, or the hosts and cards that the config names."""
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
    found = Hardware("cpu", "CPU", hosts, (_free_host_bytes(),))
    if config.device != "cpu" and cluster.gpu is not None and (prefer_named_gpu or not local):
        kind, size = CARDS[cluster.gpu]
        free = (size * GIB,) * cluster.gpus_per_host
        found = Hardware(kind, cluster.gpu, hosts, free, cluster.gpu in _NVIDIA)
    elif config.device != "cpu" and local:
        found = _own_accelerators(config) or found
    if config.device not in ("auto", found.device):
        cause = "torch finds no such device" if local else "cluster.gpu names no such card"
        raise ConfigError(f"device={config.device!r}, but {cause}")
    return found


def _own_accelerators(config: Config) -> Hardware | None:
    """Those that the maker's variable, such as ASCEND_RT_VISIBLE_DEVICES, lets torch see."""
    if (kind := devices.accelerator()) is None:
        return None
    module, is_nvidia = torch.get_device_module(kind), nvidia.is_present()
    if is_nvidia and not nvidia.has_bf16() and config.kernels in ("auto", "triton"):
        raise ConfigError("this GPU has no bf16; set kernels='torch-fp32', or device='cpu'")
    free = (
        nvidia.free_bytes(index) if is_nvidia else module.mem_get_info(index)[0]
        for index in range(torch.accelerator.device_count())
    )
    return Hardware(kind, module.get_device_name(0), 1, tuple(free), is_nvidia)


def _free_host_bytes() -> int:
    available, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    try:  # a container's limit, which psutil does not see, less what cannot be reclaimed
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(available, int((group / "memory.max").read_text()) - int(used["anon"]))
    except (OSError, ValueError, KeyError):
        return available
