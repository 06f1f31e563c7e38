"""Wait for the workers' pods, and say why they do not start."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from rlmesh.errors import RunError
from rlmesh.mesh.kubernetes.api import Api, ApiError
from rlmesh.mesh.kubernetes.options import DEFAULT_PORT, Options
from rlmesh.mesh.kubernetes.template import PORT_VARIABLE, Manifest
from rlmesh.mesh.network import tcp_address

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1
_REPORT_INTERVAL_S = 10
_OPERATORS_SELECTOR = "app.kubernetes.io/name=monarch-worker,monarch.pytorch.org/mesh-name={}"
# Waiting does not cure these. It may cure the others, such as a full cluster or a failed pull.
_HOPELESS = ("CrashLoopBackOff", "InvalidImageName", "ErrImageNeverPull")


async def wait_for_pods(api: Api, mesh: str, count: int, options: Options) -> list[str]:
    """Return the workers' addresses by rank, once `count` pods are ready.

    It raises RunError with the cause after `options.timeout`, or at once if a pod is hopeless.
    """
    selector = _selector(mesh, options)
    ranks = [str(rank) for rank in range(count)]
    start = last_report = time.monotonic()
    reported = None

    def poll() -> list[str] | str:
        """Return the addresses, or else what holds up the first pod that is not ready."""
        by_rank = _pods_by_rank(api, mesh, options)
        late = [by_rank.get(rank) for rank in ranks if not _is_ready(by_rank.get(rank))]
        if not late:
            return [_address(by_rank[rank]) for rank in ranks]
        for pod in filter(None, late):
            if _is_hopeless(pod) and not options.uses_existing_pods:
                raise RunError(f"a worker cannot start: {_explain(api, pod)}")
        if late[0] is not None:
            cause = _explain(api, late[0])
        elif options.uses_existing_pods:
            missing = next(rank for rank in ranks if rank not in by_rank)
            cause = f"none with the labels {selector} has {options.pod_rank_label}={missing}"
        else:
            cause = _last_warning(api, mesh) or "Monarch's operator has not made them; does it run?"
        return f"{count - len(late)} of {count} pods are ready: {cause}"

    while True:
        try:
            state = await asyncio.to_thread(poll)
        except ApiError as error:
            if not error.may_pass:
                raise
            state = str(error)
        if isinstance(state, list):
            return state
        now = time.monotonic()
        if options.timeout and now - start >= options.timeout:
            raise RunError(f"after cluster.options.timeout={options.timeout:g} s, {state}")
        if state != reported and now - last_report >= _REPORT_INTERVAL_S:
            logger.info(f"Waiting, as {state}")
            reported = state
            last_report = now
        await asyncio.sleep(_POLL_INTERVAL_S)


async def ready_pods(api: Api, mesh: str, count: int, options: Options) -> list[str]:
    """Return the addresses of the pods that are ready now, or none if the server does not say."""
    try:
        by_rank = await asyncio.to_thread(_pods_by_rank, api, mesh, options)
    except ApiError:
        return []
    ranks = map(str, range(count))
    return [_address(by_rank[rank]) for rank in ranks if _is_ready(by_rank.get(rank))]


def _selector(mesh: str, options: Options) -> str:
    return options.label_selector or _OPERATORS_SELECTOR.format(mesh)


def _pods_by_rank(api: Api, mesh: str, options: Options) -> dict[str | None, Manifest]:
    found = api.request("GET", "pods", labelSelector=_selector(mesh, options))["items"]
    return {
        pod["metadata"].get("labels", {}).get(options.pod_rank_label): pod
        for pod in sorted(found, key=_is_ready)  # so that an old pod does not hide a new one
    }


def _is_ready(pod: Manifest | None) -> bool:
    if pod is None or "deletionTimestamp" in pod["metadata"]:
        return False
    conditions = pod["status"].get("conditions", [])
    return any(one["type"] == "Ready" and one["status"] == "True" for one in conditions)


def _address(pod: Manifest) -> str:
    ports = [
        int(variable["value"])
        for container in pod["spec"]["containers"]
        for variable in container.get("env", [])
        if variable["name"] == PORT_VARIABLE and variable.get("value", "").isdecimal()
    ]
    return tcp_address(pod["status"]["podIP"], ports[0] if ports else DEFAULT_PORT)


def _waiting_containers(pod: Manifest) -> Iterator[Manifest]:
    for kind in ("initContainerStatuses", "containerStatuses"):
        yield from (one for one in pod["status"].get(kind, []) if "waiting" in one["state"])


def _is_hopeless(pod: Manifest) -> bool:
    return any(c["state"]["waiting"].get("reason") in _HOPELESS for c in _waiting_containers(pod))


def _explain(api: Api, pod: Manifest) -> str:
    """Say why a pod is not ready, in Kubernetes's words."""
    name = pod["metadata"]["name"]
    for container in _waiting_containers(pod):
        waiting = container["state"]["waiting"]
        if end := container.get("lastState", {}).get("terminated"):
            status = f"{end['exitCode']} ({end.get('reason', 'Error')})"
            return f"{name} exited with {status}: {end.get('message', 'no output').strip()}"
        if "message" in waiting:
            return f"{name} has {waiting.get('reason')}: {waiting['message']}"
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == "PodScheduled" and "message" in condition:
            return f"{name} is {condition.get('reason')}: {condition['message']}"
    warning = _last_warning(api, name)  # such as a volume that does not mount
    return f"{name} is {pod['status']['phase']}" + (f", with {warning}" if warning else "")


def _last_warning(api: Api, name: str) -> str | None:
    """Return the newest warning about an object, if there is one and the driver may read it."""
    with contextlib.suppress(ApiError):
        selector = f"type=Warning,involvedObject.name={name}"
        if events := api.request("GET", "events", fieldSelector=selector)["items"]:
            newest = max(events, key=lambda event: event.get("lastTimestamp") or "")
            return f"{newest.get('reason')}: {newest.get('message')}"
    return None
