"""Attach the driver to workers that listen at known addresses, whoever has started them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple
from urllib.parse import urlsplit

import monarch.actor
import monarch.config
from monarch.actor import HostMesh, attach_to_workers, enable_transport

from rlmesh.errors import RunError
from rlmesh.mesh import network

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.5
_CONNECT_TIMEOUT_S = 5
_REPORT_AFTER_S = 10
_HANDSHAKE_TIMEOUT_S = 60
# After this Monarch closes a channel to an address for good, so a host must return sooner.
_CHANNEL_TIMEOUT = "7days"


class Hosts(NamedTuple):
    """A run's hosts, and the IP address at which they reach the driver."""

    mesh: HostMesh
    driver_ip: str = network.LOOPBACK


async def attach(addresses: Sequence[str], timeout_s: float) -> Hosts:
    """Wait up to `timeout_s` for every worker's name and port, and then attach to them all.

    Monarch itself would take a late worker for a dead one.
    """
    driver_ip, dialed = await _wait_for_workers(addresses, timeout_s)
    monarch.config.configure(
        message_delivery_timeout=_CHANNEL_TIMEOUT, channel_reconnect_timeout=_CHANNEL_TIMEOUT
    )
    if not network.is_loopback(driver_ip):
        try:
            enable_transport(network.tcp_address(driver_ip, 0))
        except RuntimeError as error:
            raise RunError(
                f"Monarch has already started in this process, and not at {driver_ip}, where the "
                "workers would reach it; start this run from a new process"
            ) from error
    return await _handshake(addresses, dialed, driver_ip)


async def attach_through(gateway: str, addresses: Sequence[str], timeout_s: float) -> Hosts:
    """Attach to workers that cannot reach the driver. The worker at `gateway` stands in for it."""
    _, [dialed] = await _wait_for_workers([gateway], timeout_s)
    try:
        await asyncio.to_thread(monarch.actor.attach, dialed)
    except RuntimeError as error:
        raise RunError(f"cannot attach through {gateway}: {error}") from None
    return await _handshake(addresses, addresses, network.resolve(addresses[0])[0])


async def answering(addresses: Sequence[str], driver_ip: str, timeout_s: float) -> list[str]:
    """Return those of the workers that a driver which has attached before can attach to now."""

    async def answers(address: str) -> bool:
        _, [dialed] = await asyncio.to_thread(_route, [address], driver_ip)
        if dialed is None or not await _is_open(dialed):
            return False
        try:
            await _handshake([address], [dialed], driver_ip, timeout_s)
        except RunError:
            return False
        return True

    return list(compress(addresses, await asyncio.gather(*map(answers, addresses))))


async def attach_again(addresses: Sequence[str], driver_ip: str) -> HostMesh:
    """Return a new mesh of workers that are `answering`. Processes on earlier meshes go on."""
    _, routes = await asyncio.to_thread(_route, addresses, driver_ip)
    dialed = [route or address for route, address in zip(routes, addresses, strict=True)]
    return (await _handshake(addresses, dialed, driver_ip)).mesh


async def _handshake(
    addresses: Sequence[str],
    dialed: Sequence[str],
    driver_ip: str,
    timeout_s: float = _HANDSHAKE_TIMEOUT_S,
) -> Hosts:
    try:
        mesh = attach_to_workers(ca="trust_all_connections", workers=dialed)
        await asyncio.wait_for(mesh.initialized.as_asyncio(), timeout_s)
    except Exception as error:
        raise RunError(
            f"the workers {', '.join(addresses)} listen, but not all of them answer. Each must run "
            f"`python -m rlmesh.worker` with that address, and reach the driver at {driver_ip}"
        ) from error
    return Hosts(mesh, driver_ip)


async def _wait_for_workers(addresses: Sequence[str], timeout_s: float) -> tuple[str, list[str]]:
    """Return the driver's IP address and the addresses to dial, once all of those are open."""
    start = time.monotonic()
    has_reported = False
    while True:
        driver_ip, dialed = await asyncio.to_thread(_route, addresses)
        is_open = await asyncio.gather(*map(_is_open, dialed))
        late = ", ".join(a for a, is_up in zip(addresses, is_open, strict=True) if not is_up)
        if not late:
            return driver_ip, [address for address in dialed if address is not None]
        waited_s = time.monotonic() - start
        if waited_s >= timeout_s:
            raise RunError(f"cannot reach a worker at {late}, after waiting {timeout_s:g} s")
        if waited_s >= _REPORT_AFTER_S and not has_reported:
            logger.info(f"Waiting for the workers at {late}")
            has_reported = True
        await asyncio.sleep(_POLL_INTERVAL_S)


def _route(
    addresses: Sequence[str], driver_ip: str = network.LOOPBACK
) -> tuple[str, list[str | None]]:
    """Return the driver's IP address, and where to dial each worker, or None if not yet known."""
    named = [address for address in addresses if not network.is_local(address)]
    resolved = {}
    for address in named:
        with contextlib.suppress(OSError):  # a pod's name appears only when the pod does
            ip, port = network.resolve(address)
            if network.is_loopback(driver_ip):
                driver_ip = network.own_ip(ip)
            resolved[address] = ip, port
    dialed: dict[str, str | None] = dict.fromkeys(named)
    for address, (ip, port) in resolved.items():
        if not network.is_loopback(ip):
            dialed[address] = network.tcp_address(ip, port)
        elif len(resolved) == len(named):  # this is the driver's host, which the others must reach
            dialed[address] = network.tcp_address(driver_ip, port)
    return driver_ip, [dialed.get(address, address) for address in addresses]


async def _is_open(address: str | None) -> bool:
    if address is None:
        return False
    url = urlsplit(address)
    if url.scheme == "ipc" and not address.startswith("ipc:///"):
        return True  # Monarch's names for these are its own affair, and it retries for a while
    try:
        if url.scheme == "ipc":
            connecting = asyncio.open_unix_connection(address.removeprefix("ipc://"))
        else:
            connecting = asyncio.open_connection(url.hostname, url.port)
        _, writer = await asyncio.wait_for(connecting, _CONNECT_TIMEOUT_S)
    except OSError:  # which a timeout is too
        return False
    writer.close()
    return True
