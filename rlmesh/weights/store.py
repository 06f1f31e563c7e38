"""A client of TorchStore, which works with its released version and with its main branch."""

import importlib.util
import inspect
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from monarch.actor import ProcMesh, endpoint

from rlmesh.errors import Fault, describe_error


class StoreFault(Fault):
    """The store has failed. The error reaches the driver through whichever role was using it."""


@dataclass(frozen=True)
class Store:
    """The key-value store of one run. It holds only a name, so any process can be sent it."""

    name: str

    @staticmethod
    async def start(procs: ProcMesh) -> "Store":
        """Start a store with one storage volume in each of `procs`."""
        torchstore = import_torchstore()
        name = f"weights_{uuid.uuid4().hex[:8]}"
        try:
            strategy = torchstore.LocalRankStrategy()
            await torchstore.initialize(len(procs), strategy, name, mesh=procs)
        except Exception as error:
            raise StoreFault(f"TorchStore did not start: {error}".splitlines()[0]) from error
        return Store(name)

    async def put(self, key: str, value: Any) -> None:
        with errors_as_faults():
            await import_torchstore().put(key, value, store_name=self.name)

    async def get(self, key: str) -> Any:
        with errors_as_faults():
            return await import_torchstore().get(key, store_name=self.name)

    async def delete(self, key: str) -> None:
        with errors_as_faults():
            await import_torchstore().delete(key, store_name=self.name)


@contextmanager
def errors_as_faults() -> Iterator[None]:
    """Blame the store, and not the role that is using it, for any error in the block."""
    try:
        yield
    except Exception as error:
        raise StoreFault(f"the store failed with {describe_error(error)}") from None


def is_installed() -> bool:
    return importlib.util.find_spec("torchstore") is not None


@cache
def import_torchstore() -> Any:
    """Import TorchStore, and adapt it to our version of Monarch.

    A process must call this before its actors start, because TorchStore's circular imports break
    if two threads run them at once.
    """
    os.environ.setdefault("TORCHSTORE_RDMA_ENABLED", "0")
    # If this is unset, the import sets it, and takes over the root logger to say so.
    os.environ.setdefault("HYPERACTOR_CODEC_MAX_FRAME_LENGTH", str(1 << 36))
    import torchstore

    torchstore.api.Controller = _with_async_endpoints(torchstore.api.Controller)
    return torchstore


def _with_async_endpoints(controller: type) -> type:
    """Return a subclass of TorchStore's controller whose endpoints are all async, if one is needed.

    In TorchStore 0.1.2 the controller mixes sync and async endpoints, which Monarch refuses.
    """
    overrides = {}
    for name, attribute in vars(controller).items():
        method = getattr(attribute, "_method", None)  # the function that an endpoint wraps
        if method is not None and not inspect.iscoroutinefunction(method):
            overrides[name] = endpoint(_as_async(method))
    if not overrides:
        return controller
    # With this name and module, pickle finds the subclass in every process that has installed it.
    return type("Controller", (controller,), {**overrides, "__module__": "torchstore.api"})


def _as_async(method: Callable[..., Any]) -> Any:
    @wraps(method)
    async def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return call
