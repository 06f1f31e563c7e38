"""Have Kubernetes itself delete a run's pods once their driver is gone, however it has ended.

The lease is a Job that runs no pod, and whose deadline the driver keeps putting off. When that
passes, the Job fails and is deleted, and so is whatever names it as its owner.
"""

import logging
import math
import threading
import time
from http import HTTPStatus

from rlmesh.mesh.kubernetes.api import Api, ApiError
from rlmesh.mesh.kubernetes.template import Manifest

logger = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 10


class Lease:
    """Renews a lease from a thread, which a busy event loop cannot hold up."""

    def __init__(self, api: Api, job: Manifest, length_s: float) -> None:
        """Begin to renew `job`, which has just been created from `lease_manifest`."""
        self._api = api
        self._name = job["metadata"]["name"]
        self._length_s = length_s
        self._start = time.time()  # the monotonic clock stands still while a machine sleeps
        self._has_stopped = threading.Event()
        self.owner_reference = {
            "apiVersion": job["apiVersion"],
            "kind": job["kind"],
            "name": self._name,
            "uid": job["metadata"]["uid"],
        }
        threading.Thread(target=self._renew, daemon=True).start()

    def stop_renewing(self) -> None:
        self._has_stopped.set()

    def _renew(self) -> None:
        while not self._has_stopped.wait(self._length_s / _RENEWALS_PER_LEASE):
            deadline_s = math.ceil(time.time() - self._start + self._length_s)
            patch = {"spec": {"activeDeadlineSeconds": deadline_s}}
            try:
                self._api.request("PATCH", "jobs", self._name, patch)
            except ApiError as error:
                if self._has_stopped.is_set():
                    return
                if error.status == HTTPStatus.NOT_FOUND:
                    logger.warning(
                        f"the job {self._name} is gone, and the workers with it: it was deleted, "
                        f"or not renewed for cluster.options.lease_s={self._length_s:g}"
                    )
                    return
                logger.warning(f"cannot renew the workers' lease: {error}")


def lease_manifest(name: str, template: Manifest, length_s: float) -> Manifest:
    """Describe the Job. It has the workers' spec, so that the API server checks that at once.

    The server checks only the form of a MonarchMesh, and the operator would only log an error.
    """
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {
            "parallelism": 0,
            "activeDeadlineSeconds": math.ceil(length_s),
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": template.get("spec", {}) | {"restartPolicy": "Never"}},
        },
    }
