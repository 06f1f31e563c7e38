"""Support for any accelerator that torch has, with the settings that Ascend's documents ask for."""

import ctypes
import os
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_CUDA_ERROR_NOT_INITIALIZED = 3
_ASCEND = "npu"
_ASCEND_VARIABLES = {
    "HCCL_DETERMINISTIC": "true",
    "CLOSE_MATMUL_K_SHIFT": "1",  # or a matmul starts its sum elsewhere for each tile
    # Several roles on one host would otherwise ask for the same ports.
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
}


def accelerator() -> str | None:
    """Return the type of this machine's accelerator, such as "cuda", or None if it has none."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type


def claim(index: int) -> torch.device:
    """Make this accelerator the process's current device. Call this before using the device."""
    device_type = accelerator()
    if device_type == _ASCEND:
        for name, value in _ASCEND_VARIABLES.items():
            os.environ.setdefault(name, value)
        torch.get_device_module(device_type).set_deterministic_level(2)
    torch.accelerator.set_device_index(index)
    return torch.device(str(device_type), index)


def fork_obstacle() -> str | None:
    """Return why a fork of this process could not use the accelerator, or None if it could."""
    built_for = torch.accelerator.current_accelerator()
    if built_for is not None and (built_for.type != "cuda" or torch.version.hip):
        return "only CUDA is known to work in a fork"
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return None
    if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
        return "an import has initialized CUDA, which a fork cannot use"
    return None


def backend(device_type: str) -> str:
    """Name the device's collective backend, which a machine that only plans a run may not know."""
    known = dist.Backend.default_device_backend_map
    return known.get(device_type, f"the {device_type}'s own back end")


def has_all_floats(device_type: str) -> bool:
    """Tell whether the device has fp64 and FP8. Ascend's have no fp64, and document no FP8."""
    return device_type != _ASCEND


def widest_float(device: torch.device) -> torch.dtype:
    """Return fp64 if the device has it, and otherwise fp32."""
    return torch.float64 if has_all_floats(device.type) else torch.float32


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without a sync, so that Python can stay ahead of the device."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class DeviceTimer:
    """Times the work that is queued within a `with` block, without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self._marks: list[Any] = []

    def __enter__(self) -> None:
        self._marks = [self._mark()]

    def __exit__(self, *error: object) -> None:
        self._marks.append(self._mark())

    def seconds(self) -> float:
        """Return the time of the last block, which the device must have finished."""
        start, end = self._marks
        return end - start if self._on_cpu else start.elapsed_time(end) / 1000

    def _mark(self) -> Any:
        if self._on_cpu:
            return time.perf_counter()
        event = torch.Event(enable_timing=True)
        event.record()
        return event
