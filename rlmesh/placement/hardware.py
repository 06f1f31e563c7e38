"""The devices that a run can be placed on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from rlmesh.config.schema import ClusterConfig, Config
from rlmesh.errors import ConfigError, suggest
from rlmesh.kernels import devices, nvidia
from rlmesh.placement.host_memory import free_host_bytes

GIB = 1 << 30


class _GpuModel(NamedTuple):
    device_type: str  # as torch names it
    usable_gib: int  # the memory that it offers a program
    is_nvidia: bool


# The values that `cluster.gpu` may have.
_GPU_MODELS = {
    "A10G": _GpuModel("cuda", 22, is_nvidia=True),
    "L40S": _GpuModel("cuda", 44, is_nvidia=True),
    "A100-40": _GpuModel("cuda", 39, is_nvidia=True),
    "A100-80": _GpuModel("cuda", 79, is_nvidia=True),
    "H100": _GpuModel("cuda", 79, is_nvidia=True),
    "H200": _GpuModel("cuda", 139, is_nvidia=True),
    "MI300X": _GpuModel("cuda", 191, is_nvidia=False),
    "910B": _GpuModel("npu", 60, is_nvidia=False),
}
# Dense bf16 TFLOP/s from the data sheets. The first key that occurs in a device's name applies.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "A10G": 70,
}


@dataclass(frozen=True)
class Hardware:
    """One or more identical hosts. A host without GPUs counts as one device."""

    device: str  # the device type, as torch names it
    name: str
    hosts: int
    free_bytes: tuple[int, ...]  # for each device of one host
    is_nvidia: bool = False
    unused: frozenset[tuple[int, int | None]] = frozenset()  # lost devices, by host and number

    @property
    def num_devices(self) -> int:
        return self.hosts * len(self.free_bytes) - len(self.unused)

    @property
    def peak_flops(self) -> float | None:
        """The peak FLOP/s of one device, or None if it is not known."""
        for model, tflops in _PEAK_TFLOPS.items():
            if model in self.name:
                return tflops * 1e12
        return None


def find_hardware(config: Config, prefer_named_gpu: bool) -> Hardware:
    """Describe the hardware that the config will run on.

    A local run gets this machine's devices, and any other the GPUs that `cluster.gpu` names. With
    `prefer_named_gpu`, as for a dry run, `cluster.gpu` applies to a local run too.
    """
    cluster = config.cluster
    _check_cluster_config(cluster)
    num_hosts = len(cluster.workers) or cluster.hosts
    is_local = cluster.launcher == "local"
    hardware = Hardware("cpu", "CPU", num_hosts, (free_host_bytes(),))
    if config.device != "cpu" and cluster.gpu is not None and (prefer_named_gpu or not is_local):
        model = _GPU_MODELS[cluster.gpu]
        free_bytes = (model.usable_gib * GIB,) * cluster.gpus_per_host
        hardware = Hardware(model.device_type, cluster.gpu, num_hosts, free_bytes, model.is_nvidia)
    elif config.device != "cpu" and is_local:
        hardware = _local_accelerators(config) or hardware
    if config.device not in ("auto", hardware.device):
        cause = "torch finds no such device" if is_local else "cluster.gpu names no such card"
        raise ConfigError(f"device={config.device!r}, but {cause}")
    return hardware


def kubernetes_resource(gpu: str) -> str:
    """Return the name under which Kubernetes offers a model of GPU that `cluster.gpu` may name."""
    model = _GPU_MODELS[gpu]
    if model.device_type == "npu":
        return "huawei.com/Ascend910"
    return "nvidia.com/gpu" if model.is_nvidia else "amd.com/gpu"


def _check_cluster_config(cluster: ClusterConfig) -> None:
    if (cluster.launcher == "workers") != bool(cluster.workers):
        raise ConfigError("cluster.launcher='workers' and cluster.workers go together")
    if cluster.launcher in ("local", "workers") and (cluster.hosts > 1 or cluster.options):
        raise ConfigError(
            "cluster.hosts and cluster.options need the launcher 'slurm' or 'kubernetes'"
        )
    for name, value in cluster.env.items():
        is_name = isinstance(name, str) and name.isidentifier()
        if not is_name or type(value) not in (str, int) or "\0" in str(value):
            raise ConfigError(
                f"cluster.env has {name!r}: {value!r}; give each variable's name a text or an "
                'integer, as in {"NCCL_DEBUG": "INFO"}'
            )
    if cluster.gpu is not None and cluster.gpu not in _GPU_MODELS:
        raise ConfigError(
            f"cluster.gpu={cluster.gpu!r} is not known; {suggest(cluster.gpu, _GPU_MODELS)}"
        )


def _local_accelerators(config: Config) -> Hardware | None:
    """Describe the accelerators that torch sees, or return None if there are none.

    The vendor's variable, such as CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES, selects them.
    """
    device_type = devices.accelerator()
    if device_type is None:
        return None
    device_module = torch.get_device_module(device_type)
    is_nvidia = nvidia.is_present()
    if is_nvidia and not nvidia.has_bf16() and config.kernels in ("auto", "triton"):
        raise ConfigError("this GPU has no bf16; set kernels='torch-fp32', or device='cpu'")
    free_bytes = tuple(
        nvidia.free_bytes(index) if is_nvidia else device_module.mem_get_info(index)[0]
        for index in range(torch.accelerator.device_count())
    )
    return Hardware(device_type, device_module.get_device_name(0), 1, free_bytes, is_nvidia)
