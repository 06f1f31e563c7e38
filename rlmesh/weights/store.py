"""TorchStore, in its released version or from its main branch."""

import importlib.util
import inspect
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from monarch.actor import ProcMesh, endpoint

from rlmesh.errors import Fault


class StoreFault(Fault):
    """It reaches the driver through whichever role was using the store."""


def is_installed() -> bool:
    return importlib.util.find_spec("torchstore") is not None


@cache
def import_torchstore() -> Any:
    """Call this in a process before its actors start: two at once break on its circular imports."""
    os.environ.setdefault("TORCHSTORE_RDMA_ENABLED", "0")
    # Left unset, the import sets it and takes over the root logger to say so.
    os.environ.setdefault("HYPERACTOR_CODEC_MAX_FRAME_LENGTH", str(1 << 36))
    import torchstore

    # In 0.1.2 the controller mixes sync and async endpoints, which Monarch refuses.
    controller = torchstore.api.Controller
    methods = {name: getattr(value, "_method", None) for name, value in vars(controller).items()}
    if sync := {n: m for n, m in methods.items() if m and not inspect.iscoroutinefunction(m)}:
        endpoints = {name: endpoint(_as_async(method)) for name, method in sync.items()}
        torchstore.api.Controller = type(
            "Controller", (controller,), {**endpoints, "__module__": "torchstore.api"}
        )
    return torchstore


def _as_async(method: Callable[..., Any]) -> Any:
    @wraps(method)
    async def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return call


@dataclass(frozen=True)
class Store:
    """One run's store, by name: any of its processes can hold this."""

    name: str

    @staticmethod
    async def start(procs: ProcMesh) -> "Store":
        """Each of `procs` gets a storage volume."""
        torchstore, name = import_torchstore(), f"weights_{uuid.uuid4().hex[:8]}"
        try:
            strategy = torchstore.LocalRankStrategy()
            await torchstore.initialize(len(procs), strategy, name, mesh=procs)
        except Exception as error:
            raise StoreFault(f"TorchStore did not start: {error}".splitlines()[0]) from error
        return Store(name)

    async def put(self, key: str, value: Any) -> None:
        await self._ask("put", key, value)

    async def get(self, key: str) -> Any:
        return await self._ask("get", key)

    async def delete(self, key: str) -> None:
        await self._ask("delete", key)

    async def _ask(self, verb: str, *arguments: Any) -> Any:
        try:
            return await getattr(import_torchstore(), verb)(*arguments, store_name=self.name)
        except Exception as error:
            raise StoreFault(f"the store failed with {type(error).__name__}: {error}") from None
