"""Create a run's MonarchMesh, which Monarch's operator turns into pods, and delete it again.

Monarch's own `KubernetesJob` cannot give a mesh an owner, patches one that has the same name, and
does not say why a pod is late.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from rlmesh.config.schema import ClusterConfig
from rlmesh.errors import ConfigError, RunError
from rlmesh.mesh.kubernetes.api import Api, ApiError
from rlmesh.mesh.kubernetes.lease import Lease, lease_manifest
from rlmesh.mesh.kubernetes.options import Options, parse_options
from rlmesh.mesh.kubernetes.pods import ready_pods, wait_for_pods
from rlmesh.mesh.kubernetes.template import Manifest, check_template, pod_template

logger = logging.getLogger(__name__)


class Pods(NamedTuple):
    """A run's workers. A pod that is replaced has another address."""

    addresses: list[str]  # at the start
    list_ready: Callable[[], Awaitable[list[str]]]


@contextlib.asynccontextmanager
async def kubernetes_workers(cluster: ClusterConfig, logs: Path) -> AsyncIterator[Pods]:
    """Yield `cluster.hosts` workers, and afterwards delete what was created."""
    options = parse_options(cluster.options)
    async with contextlib.AsyncExitStack() as stack:
        api = await asyncio.to_thread(Api, options)
        stack.callback(api.close)
        if options.uses_existing_pods:
            name = "rlmesh"
        else:
            name = f"rlmesh{secrets.token_hex(5)}"  # the operator allows only letters and digits
            template = await asyncio.to_thread(_template, api, cluster, options, logs)
            await _create_mesh(stack, api, name, template, cluster.hosts, options)
            logger.info(f"Created the MonarchMesh {name} in the namespace {api.namespace}")
        addresses = await wait_for_pods(api, name, cluster.hosts, options)
        yield Pods(addresses, partial(ready_pods, api, name, cluster.hosts, options))


def _template(api: Api, cluster: ClusterConfig, options: Options, logs: Path) -> Manifest:
    if options.pod_template is not None:
        return api.to_json(options.pod_template)
    if options.is_monarchs_job:
        return pod_template(cluster, options, driver=None)
    template = pod_template(cluster, options, _own_pod_spec(api))
    check_template(template, logs)
    return template


def _own_pod_spec(api: Api) -> Manifest | None:
    """Return the spec of the driver's pod, which is named as its host is, if there is one."""
    try:
        return api.request("GET", "pods", socket.gethostname())["spec"]
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None


async def _create_mesh(
    stack: contextlib.AsyncExitStack,
    api: Api,
    name: str,
    template: Manifest,
    count: int,
    options: Options,
) -> None:
    """Create the lease and the mesh that it owns. `stack` deletes both."""
    # As with Monarch's job, a field of `pod_template` that the server does not know is dropped.
    validation = "Strict" if options.pod_template is None else "Ignore"

    async def create(resource: str, manifest: Manifest) -> Manifest:
        try:
            created = await asyncio.to_thread(
                api.request, "POST", resource, body=manifest, fieldValidation=validation
            )
        except ApiError as error:
            if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                raise ConfigError(
                    f"cluster.options give pods that are not valid. {error}"
                ) from None
            raise
        stack.push_async_callback(asyncio.to_thread, _delete, api, resource, name)
        return created

    metadata: Manifest = {"name": name, "labels": options.labels}
    metadata["annotations"] = options.annotations
    try:
        job = await create("jobs", lease_manifest(name, template, options.lease_s))
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:  # the rights for Monarch's job are enough to run
            raise
        logger.warning(f"if this driver is killed, its pods will stay. {error}")
    else:
        lease = Lease(api, job, options.lease_s)
        stack.callback(lease.stop_renewing)
        metadata["ownerReferences"] = [lease.owner_reference]
    mesh = {
        "apiVersion": "monarch.pytorch.org/v1alpha1",
        "kind": "MonarchMesh",
        "metadata": metadata,
        "spec": {"replicas": count, "port": options.port, "podTemplate": template},
    }
    try:
        await create("monarchmeshes", mesh)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise RunError(f"is Monarch's operator installed? {error}") from None
        raise


def _delete(api: Api, resource: str, name: str) -> None:
    """Only warn of a failure, which must not hide how the run has ended."""
    try:
        api.request("DELETE", resource, name, propagationPolicy="Background")
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            logger.warning(f"cannot delete {resource}/{name}. {error}")
