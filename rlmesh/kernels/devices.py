"""Any accelerator that torch has, and what the makers' documentation asks for on Ascend's."""

import os

import torch
import torch.distributed as dist

_ASCEND = "npu"
_ASCEND_VARIABLES = {
    "HCCL_DETERMINISTIC": "true",
    "CLOSE_MATMUL_K_SHIFT": "1",  # or a matmul starts its sum elsewhere for each tile
    # Several roles on one host would otherwise ask for the same ports.
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
}


def accelerator() -> str | None:
    """The device type, if this machine has any of it."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type


def claim(index: int) -> torch.device:
    """Make it this process's device, before any work there."""
    if (kind := accelerator()) == _ASCEND:
        for name, value in _ASCEND_VARIABLES.items():
            os.environ.setdefault(name, value)
        torch.get_device_module(kind).set_deterministic_level(2)
    torch.accelerator.set_device_index(index)
    return torch.device(str(kind), index)


def backend(device_type: str) -> str:
    """Of its collectives. A machine that only plans the run may not know it."""
    known = dist.Backend.default_device_backend_map
    return known.get(device_type, f"the {device_type}'s own back end")


def has_all_floats(device_type: str) -> bool:
    """Ascend's have no fp64, and their documentation shows no FP8."""
    return device_type != _ASCEND


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_all_floats(device.type) else torch.float32
